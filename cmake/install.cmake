# What `cmake --install`, the wheel and the Debian package hold.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# On clusters, MPI and the other libraries often lie outside the loader's own folders.
set_target_properties(meshc meshc_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                                                     BUILD_WITH_INSTALL_RPATH ON)

set(share ${CMAKE_INSTALL_DATADIR})
set(man ${CMAKE_INSTALL_MANDIR})
if(SKBUILD)
  set(share ${SKBUILD_DATA_DIR}/share)
  set(man ${share}/man)
endif()

# Installs what `meshc describe FORM` prints.
function(install_description form path)
  set(text ${generated_dir}/description.${form})
  add_custom_command(OUTPUT ${text} COMMAND meshc describe ${form} > ${text}.new
                     COMMAND ${CMAKE_COMMAND} -E rename ${text}.new ${text} DEPENDS meshc VERBATIM)
  add_custom_target(describe_${form} ALL DEPENDS ${text})
  get_filename_component(folder ${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  install(FILES ${text} DESTINATION ${folder} RENAME ${name})
endfunction()

if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  install_description(man ${man}/man1/meshc.1)
  install_description(bash ${share}/bash-completion/completions/meshc)
  install_description(zsh ${share}/zsh/site-functions/_meshc)
endif()

set(interfaces api/meshc.h api/meshc.f90)
if(SKBUILD)
  # The module cannot tell where pip has put the command, so it has a copy of its own.
  install(TARGETS meshc RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS meshc meshc_library RUNTIME DESTINATION meshc
          LIBRARY DESTINATION meshc NAMELINK_SKIP)
  install(FILES ${interfaces} DESTINATION meshc)
  return()
endif()

install(TARGETS meshc)
install(TARGETS meshc_library EXPORT meshc INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${interfaces} TYPE INCLUDE)

# A .mod file serves only one compiler, so a target that links meshc::fortran compiles the source.
add_library(meshc_fortran INTERFACE)
set_target_properties(meshc_fortran PROPERTIES EXPORT_NAME fortran)
target_sources(meshc_fortran INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/meshc.f90>)
target_link_libraries(meshc_fortran INTERFACE meshc_library)
install(TARGETS meshc_fortran EXPORT meshc)

install(FILES ${schemas} DESTINATION ${share}/meshc/proto)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE PATTERN build EXCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/meshc)
install(EXPORT meshc NAMESPACE meshc:: FILE meshcConfig.cmake DESTINATION ${package})
write_basic_package_version_file(${generated_dir}/meshcConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${generated_dir}/meshcConfigVersion.cmake DESTINATION ${package})

# Its paths are relative to the file, since the prefix may be chosen as late as at installation.
file(RELATIVE_PATH to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/meshc.pc.in ${generated_dir}/meshc.pc @ONLY)
install(FILES ${generated_dir}/meshc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "meshc maintainers" CACHE STRING "The Debian package's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${PROJECT_DESCRIPTION})
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "meshc splits an ONNX model or a mesh program over CPU machines, and runs it
on MPI and OpenMP. This package has the program, the library, its header and its Fortran module.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ
                                                GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_STRIP_FILES ON)
# Linking shows the libraries, but not that meshc starts the mpirun of the same MPI.
if(MPI_C_LIBRARIES MATCHES "mpich")
  set(CPACK_DEBIAN_PACKAGE_DEPENDS mpich)
else()
  set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
endif()
include(CPack)
