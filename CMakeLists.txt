cmake_minimum_required(VERSION 3.18)

# The build stages the Python module in python/meshc, which is also where its sources are.
get_filename_component(source_dir ${CMAKE_CURRENT_SOURCE_DIR} REALPATH)
get_filename_component(binary_dir ${CMAKE_CURRENT_BINARY_DIR} REALPATH)
if(source_dir STREQUAL binary_dir)
  message(FATAL_ERROR "meshc needs a build folder of its own. Remove CMakeCache.txt and "
                      "CMakeFiles, and run: cmake -S . -B build")
endif()

project(meshc VERSION 0.5.0 DESCRIPTION "Runs one tensor graph across MPI ranks" LANGUAGES C)

option(MESHC_WERROR "Treat compiler warnings as errors" OFF)
set(MESHC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The program and the shared library are linked from the same objects.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

add_compile_definitions(_GNU_SOURCE MESHC_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Wno-missing-field-initializers -fno-math-errno)
if(MESHC_WERROR)
  add_compile_options(-Werror)
endif()
if(MESHC_SANITIZE)
  # A report needs only the lines. A Debug build has the variables too.
  add_compile_options(-fsanitize=${MESHC_SANITIZE} -fno-sanitize-recover=all
                      $<$<NOT:$<CONFIG:Debug>>:-g1> -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MESHC_SANITIZE})
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET libprotobuf-c hwloc jansson libxxhash libzip)

# LLVM's OpenMP runtime with either compiler: -fopenmp on the link line would give gcc's libgomp.
find_library(LIBOMP NAMES libomp.so.5 omp REQUIRED)

find_program(PROTOC_C protoc-c REQUIRED)
file(GLOB schemas CONFIGURE_DEPENDS proto/*.proto)
set(generated_dir ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
foreach(schema ${schemas})
  get_filename_component(name ${schema} NAME_WE)
  set(stem ${generated_dir}/proto/${name}.pb-c)
  add_custom_command(
    OUTPUT ${stem}.c ${stem}.h
    COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --c_out=${generated_dir} ${schema}
    DEPENDS ${schemas} VERBATIM)
  list(APPEND generated ${stem}.c)
endforeach()

# In the order of the layers: each may include only those before it.
set(layers base mesh ir kernels ops formats lowering bind launcher driver)
foreach(layer ${layers})
  file(GLOB_RECURSE ${layer}_sources CONFIGURE_DEPENDS ${layer}/*.c)
  list(APPEND sources ${${layer}_sources})
endforeach()
set_source_files_properties(${launcher_sources} PROPERTIES COMPILE_OPTIONS -fopenmp)

# Ranks compare a digest of the sources when they meet.
list(TRANSFORM layers APPEND "/*.[ch]" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE digested CONFIGURE_DEPENDS ${patterns} api/*.[ch] cli/*.[ch])
list(JOIN digested "\n" digested_lines)
file(GENERATE OUTPUT ${generated_dir}/digested.txt CONTENT "${digested_lines}\n")
add_custom_command(
  OUTPUT ${generated_dir}/build.c
  COMMAND ${CMAKE_COMMAND} -DLIST=${generated_dir}/digested.txt -DOUTPUT=${generated_dir}/build.c
          -P ${PROJECT_SOURCE_DIR}/cmake/digest.cmake
  DEPENDS ${digested} ${generated_dir}/digested.txt cmake/digest.cmake VERBATIM)
list(APPEND generated ${generated_dir}/build.c)

# Coverage guides the fuzzers through the readers. For a long search, adding fuzzer-no-link to
# MESHC_SANITIZE extends it to everything.
if(MESHC_SANITIZE MATCHES "address" AND CMAKE_C_COMPILER_ID MATCHES "Clang")
  set_source_files_properties(${formats_sources} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()

# Only a kernel's own file gets its instruction set; which one runs is chosen at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  file(GLOB_RECURSE avx2 CONFIGURE_DEPENDS kernels/*_avx2.c)
  file(GLOB_RECURSE avx512 CONFIGURE_DEPENDS kernels/*_avx512.c)
  set_source_files_properties(${avx2} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${avx512} PROPERTIES COMPILE_OPTIONS "-mavx512f;-mfma;-mf16c")
  file(GLOB_RECURSE avx512bw CONFIGURE_DEPENDS kernels/*_avx512bw.c)
  file(GLOB_RECURSE avx512vnni CONFIGURE_DEPENDS kernels/*_avx512vnni.c)
  set(bw_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  set_source_files_properties(${avx512bw} PROPERTIES COMPILE_OPTIONS "${bw_flags}")
  set_source_files_properties(${avx512vnni} PROPERTIES COMPILE_OPTIONS "${bw_flags};-mavx512vnni")
  file(GLOB_RECURSE amx CONFIGURE_DEPENDS kernels/*_amx.c)
  set(amx_flags ${bw_flags} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
  set_source_files_properties(${amx} PROPERTIES COMPILE_OPTIONS "${amx_flags}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  file(GLOB_RECURSE neondot CONFIGURE_DEPENDS kernels/*_neondot.c)
  set_source_files_properties(${neondot} PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()

# With UBSan's checks and full debugging information, an unrolled kernel takes minutes to compile.
if(MESHC_SANITIZE)
  set(unrolled_options -g1 -fno-sanitize=undefined -Wno-pass-failed)
  set(unrolled ${kernels_sources})
  list(FILTER unrolled INCLUDE REGEX
       "/((integer|paged|quant)/[^/]*_(amx|avx|neon|portable)|simd/sum)[^/]*$")
  set_property(SOURCE ${unrolled} APPEND PROPERTY COMPILE_OPTIONS ${unrolled_options})
endif()

# `meshc tune --object-dir` writes these sources out again, so the program carries their text.
file(GLOB bodies RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS kernels/gemm/gemm_*body.h)
foreach(path base/arena.h ${bodies} kernels/gemm/gemm_tile.h kernels/gemm/gemm_nest.h
        kernels/gemm/gemm_nest.c kernels/gemm/gemm_portable.c kernels/gemm/gemm_neon.c
        kernels/gemm/gemm_avx2.c kernels/gemm/gemm_avx512.c kernels/simd/vec_avx2.h
        kernels/simd/vec_avx512.h kernels/simd/specialise.h)
  file(READ ${path} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes ${bytes})
  string(APPEND kernel_sources "{\"${path}\", (const unsigned char[]){${bytes}0}},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
file(CONFIGURE OUTPUT ${generated_dir}/kernel_sources.inc CONTENT "${kernel_sources}")

# The lowest layer must not see MPI's headers: conda's lie beside an iconv.h that is not libc's.
list(REMOVE_ITEM sources ${base_sources})
add_library(meshc_base OBJECT ${base_sources})
target_include_directories(meshc_base PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(meshc_base PRIVATE PkgConfig::DEPS Threads::Threads)

add_library(meshc_core STATIC $<TARGET_OBJECTS:meshc_base> ${sources} ${generated})
target_include_directories(meshc_core PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(meshc_core SYSTEM PUBLIC ${generated_dir})
target_link_libraries(meshc_core PUBLIC PkgConfig::DEPS MPI::MPI_C ${LIBOMP} Threads::Threads m rt)

# Only the program serves HTTP, so the library does without these dependencies.
pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.73 zlib)
file(GLOB service_sources CONFIGURE_DEPENDS service/*.c)
add_library(meshc_service STATIC ${service_sources})
target_link_libraries(meshc_service PUBLIC meshc_core PkgConfig::HTTP)
if(MESHC_SANITIZE MATCHES "address" AND CMAKE_C_COMPILER_ID MATCHES "Clang")
  target_compile_options(meshc_service PRIVATE -fsanitize=fuzzer-no-link)
endif()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(meshc ${cli_sources})
target_link_libraries(meshc PRIVATE meshc_service)

include(cmake/library.cmake)
include(cmake/install.cmake)

add_executable(matmul_timer EXCLUDE_FROM_ALL bench/matmul_timer.c)
target_link_libraries(matmul_timer PRIVATE meshc_core ${CMAKE_DL_LIBS})
add_executable(quantised_timer EXCLUDE_FROM_ALL bench/quantised_timer.c)
target_compile_options(quantised_timer PRIVATE -fopenmp)
target_link_libraries(quantised_timer PRIVATE meshc_core)
add_library(slow_rank MODULE EXCLUDE_FROM_ALL bench/slow_rank.c)
add_executable(fma_peak EXCLUDE_FROM_ALL bench/fma_peak.c)
target_compile_options(fma_peak PRIVATE -march=native -ffp-contract=fast)
add_executable(memory_peak EXCLUDE_FROM_ALL bench/memory_peak.c)
target_compile_options(memory_peak PRIVATE -march=native -fopenmp)
target_link_libraries(memory_peak PRIVATE ${LIBOMP})
add_executable(transfers_mpi EXCLUDE_FROM_ALL bench/transfers_mpi.c)
target_link_libraries(transfers_mpi PRIVATE MPI::MPI_C)
add_executable(solver_timer EXCLUDE_FROM_ALL bench/solver_timer.c)
target_link_libraries(solver_timer PRIVATE meshc::meshc MPI::MPI_C)
add_executable(jacobi_mpi EXCLUDE_FROM_ALL bench/jacobi_mpi.c)
target_compile_options(jacobi_mpi PRIVATE -O3 -march=native)
target_link_libraries(jacobi_mpi PRIVATE MPI::MPI_C)

pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
if(CMOCKA_FOUND)
  enable_testing()
  add_subdirectory(tests)
endif()
