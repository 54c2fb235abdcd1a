# A project of its own, on an installed meshc:
#   cmake -S examples/fortran_solver -B build-solver && cmake --build build-solver
#   mpirun -np 4 build-solver/solver examples/fortran_solver/rate.meshir
cmake_minimum_required(VERSION 3.18)
project(solver LANGUAGES Fortran)

find_package(MPI REQUIRED)
find_package(meshc REQUIRED)

add_executable(solver solver.f90)
target_link_libraries(solver PRIVATE meshc::fortran MPI::MPI_Fortran)
