# Writes OUTPUT, a C file that names this build by the sources listed in the file LIST. Builds of
# the same sources can run a job together, whatever compiled them.
file(STRINGS ${LIST} paths ENCODING UTF-8)
foreach(path ${paths})
  file(SHA1 ${path} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA1 digest ${digests})
string(SUBSTRING ${digest} 0 12 digest)
file(WRITE ${OUTPUT} "#include \"base/build.h\"\n"
                     "const char this_build[] = MESHC_VERSION \" (sources ${digest})\";\n")
