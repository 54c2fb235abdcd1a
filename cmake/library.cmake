# libmeshc, and the Python module on top of it.
file(GLOB api_sources CONFIGURE_DEPENDS api/*.c)
add_library(meshc_library SHARED ${api_sources})
add_library(meshc::meshc ALIAS meshc_library)
set(exports ${PROJECT_SOURCE_DIR}/api/exports.map)
# meshc.h only ever grows, so the soname does not follow the release.
set_target_properties(meshc_library PROPERTIES OUTPUT_NAME meshc EXPORT_NAME meshc SOVERSION 0
                                               LINK_DEPENDS ${exports})
target_include_directories(meshc_library INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api>)
target_link_libraries(meshc_library PRIVATE meshc_core)
target_link_options(meshc_library PRIVATE LINKER:--version-script=${exports})

# With PYTHONPATH=BUILD/python, the module can be used without installing it.
set(module ${PROJECT_BINARY_DIR}/python/meshc)
file(GLOB module_files CONFIGURE_DEPENDS python/meshc/*.py python/meshc/py.typed python/meshc/_text)
file(GLOB staged ${module}/*)
foreach(path ${staged})
  if(IS_SYMLINK ${path})
    file(REMOVE ${path})
  endif()
endforeach()
file(MAKE_DIRECTORY ${module})
foreach(path ${module_files} ${PROJECT_BINARY_DIR}/meshc ${PROJECT_BINARY_DIR}/libmeshc.so.0)
  get_filename_component(name ${path} NAME)
  file(CREATE_LINK ${path} ${module}/${name} SYMBOLIC)
endforeach()
configure_file(cmake/meshc-text.in meshc-text COPYONLY)
