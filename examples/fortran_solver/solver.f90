! A puff of smoke in the wind, by Heun's method. A model gives the rate of change.
!
! The ranks form a grid, and each keeps one tile of the field. The model's stencil reads across the
! tiles' edges, and meshc sends those halos: no rank holds the whole.
program solver
    use, intrinsic :: iso_fortran_env, only: error_unit
    use mpi_f08
    use meshc
    implicit none

    integer, parameter :: whole(2) = [45, 22], n_steps = 40
    real, parameter :: dt = 0.5
    type(meshc_session) :: model
    real, allocatable :: smoke(:, :), first_rate(:, :), second_rate(:, :)
    integer :: rank, n_ranks, provided, parts(2), place(2), low(2), high(2), step, i, j
    character(4096) :: path

    call MPI_Init_thread(MPI_THREAD_FUNNELED, provided)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, n_ranks)
    if (command_argument_count() /= 1) call fail("usage: mpirun -np N solver MODEL")
    call get_command_argument(1, path)

    ! As meshc deals tiles out: ranks count along x first, and the first parts have one cell more.
    parts = 0
    call MPI_Dims_create(n_ranks, 2, parts)
    place = [mod(rank, parts(1)), rank/parts(1)]
    low = place*(whole/parts) + min(place, mod(whole, parts)) + 1
    high = low + whole/parts - merge(0, 1, place < mod(whole, parts))
    allocate (smoke(low(1):high(1), low(2):high(2)))
    allocate (first_rate, second_rate, mold=smoke)
    do concurrent(i=low(1):high(1), j=low(2):high(2))
        smoke(i, j) = exp(-((i - 18)**2 + (j - 10)**2)/8.0)
    end do

    ! In one part, every rank gets all of `peak`.
    call check(meshc_open(path, MPI_COMM_WORLD, model, options=["--threads=1"], &
                          tiles=[meshc_tile("smoke", parts), meshc_tile("rate", parts), &
                                 meshc_tile("peak", [1])]))
    do step = 0, n_steps
        call ask_model(smoke, first_rate)
        if (mod(step, 10) == 0) call report()
        call ask_model(smoke + dt*first_rate, second_rate)
        smoke = smoke + dt*(first_rate + second_rate)/2
    end do
    call meshc_close(model)
    call MPI_Finalize()

contains

    subroutine ask_model(field, rate)
        real, intent(in) :: field(:, :)
        real, intent(inout) :: rate(:, :)
        call meshc_give(model, "smoke", field)
        call check(meshc_run(model))
        call check(meshc_result(model, "rate", rate))
    end subroutine

    subroutine report()
        real :: peak, sums(3)
        call check(meshc_result(model, "peak", peak))
        sums = [sum(smoke), sum(sum(smoke, 2)*[(i, i=low(1), high(1))]), &
                sum(sum(smoke, 1)*[(j, j=low(2), high(2))])]
        call MPI_Allreduce(MPI_IN_PLACE, sums, 3, MPI_REAL, MPI_SUM, MPI_COMM_WORLD)
        if (rank == 0) print "(a, i0, a, f8.6, a, 2f9.4)", &
            "step ", step, ": peak ", peak, ", centre", sums(2:)/sums(1)
    end subroutine

    subroutine check(status)
        integer, intent(in) :: status
        if (status /= MESHC_OK) call fail(meshc_error(model))
    end subroutine

    subroutine fail(why)
        character(*), intent(in) :: why
        write (error_unit, "(2a)") "solver: ", why
        call MPI_Abort(MPI_COMM_WORLD, 1)
    end subroutine
end program
