# Each file of unit/ is one cmocka program. `cmake --build build --target unit_tests` builds them.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/test_*.c)
add_custom_target(unit_tests)
foreach(source ${unit_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE meshc_service PkgConfig::CMOCKA)
  add_dependencies(unit_tests ${name})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

# A processor with AVX-512 would otherwise never run the loops that others use.
foreach(name test_loops test_formula test_quant test_paged)
  add_test(NAME ${name}_avx2 COMMAND ${name})
  set_tests_properties(${name}_avx2 PROPERTIES TIMEOUT 300 ENVIRONMENT MESHC_ISA=avx2)
endforeach()
add_test(NAME test_paged_portable COMMAND test_paged)
set_tests_properties(test_paged_portable PROPERTIES TIMEOUT 300 ENVIRONMENT MESHC_ISA=portable)

# Each fuzz/fuzz_*.c is one libFuzzer target; see fuzz/run.py. Only clang can link them, but
# clang-tidy needs to find them in every build.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/fuzz_*.c)
add_custom_target(fuzzers)
foreach(source ${fuzz_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} EXCLUDE_FROM_ALL ${source} fuzz/fuzz.c)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(${name} PRIVATE meshc_service)
  add_dependencies(fuzzers ${name})
endforeach()

# Emulated intrinsics take long to optimise, and the tests are small.
foreach(name test_gemm_avx512 test_f64_avx512 test_gemm_neon test_gemm_f64_neon test_formula
        test_quant_neon test_quant_neondot test_quant_avx512bw test_quant_avx512vnni
        test_integer_neon test_integer_neondot)
  target_compile_options(${name} PRIVATE -O1 -Wno-psabi ${unrolled_options})
endforeach()

add_dependencies(test_pool meshc)

# Programs on the public header alone, which the Python tests start.
add_executable(api_client EXCLUDE_FROM_ALL api/client.c)
add_executable(solver EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/solver/solver.c)
foreach(name api_client solver)
  set_target_properties(${name} PROPERTIES C_STANDARD 99)
  target_link_libraries(${name} PRIVATE meshc::meshc MPI::MPI_C Threads::Threads m)
  add_dependencies(unit_tests ${name})
endforeach()

add_library(count_calls MODULE EXCLUDE_FROM_ALL api/count_calls.c)
target_link_libraries(count_calls PRIVATE MPI::MPI_C)
add_dependencies(unit_tests count_calls)

# Nothing runs the benchmarks' programs here, but they must keep building.
add_dependencies(unit_tests matmul_timer quantised_timer fma_peak memory_peak transfers_mpi jacobi_mpi
                 solver_timer)
