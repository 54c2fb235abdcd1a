# A project of its own, on an installed meshc:
#   cmake -S examples/solver -B build-solver && cmake --build build-solver
#   mpirun -np 3 build-solver/solver examples/solver/source.meshir
cmake_minimum_required(VERSION 3.18)
project(solver LANGUAGES C)

find_package(MPI REQUIRED)
find_package(meshc 0.1 REQUIRED)

add_executable(solver solver.c)
target_link_libraries(solver PRIVATE meshc::meshc MPI::MPI_C)
