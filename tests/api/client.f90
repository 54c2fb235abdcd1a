! A user's program on the module meshc and `use mpi`, for two ranks in this folder.
program client
    use, intrinsic :: iso_c_binding
    use mpi
    use meshc
    implicit none

    type(meshc_session) :: s
    integer :: rank, provided, ierror, i

    call check_types_and_ports()
    call MPI_Init_thread(MPI_THREAD_FUNNELED, provided, ierror)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
    call check_whole_arrays()
    call check_tiles()
    call MPI_Finalize(ierror)
    if (rank == 0) print "(a)", meshc_version()

contains

    subroutine check(holds, what)
        logical, intent(in) :: holds
        character(*), intent(in) :: what
        if (.not. holds) error stop what//"; the last error: "//meshc_error(s)
    end subroutine

    subroutine ok(status)
        integer, intent(in) :: status
        call check(status == MESHC_OK, "a call failed")
    end subroutine

    subroutine fails(status, wanted, text)
        integer, intent(in) :: status, wanted
        character(*), intent(in) :: text
        call check(status == wanted .and. index(meshc_error(s), text) > 0, "no error: "//text)
    end subroutine

    subroutine check_types_and_ports()
        type(meshc_port) :: port
        real(c_double) :: wide(3, 2), scalar
        integer(c_int8_t) :: i8(2)
        integer(c_int16_t) :: i16(2)
        integer(c_int32_t) :: none(0)
        integer(c_int64_t) :: i64(2)
        logical(c_bool) :: flags(2)
        logical :: unmasked(3)
        character(40) :: padded = "kinds.meshir"

        call ok(meshc_open(padded, MESHC_NO_MPI, s, [character(12) :: "--threads", "1", ""]))
        call check(meshc_input(s, 1, port), "the first input")
        call check(port%name == "f32" .and. port%type == MESHC_F32 .and. port%n_axes == 2 .and. &
                   all(port%shape == [3, -1]) .and. all(port%symbols == ["    ", "rows"]) .and. &
                   .not. port%optional, "its port")
        call check(meshc_input(s, 9, port), "the last input")
        call check(port%optional, "its default")
        call check(meshc_output(s, 2, port), "the second output")
        call check(port%name == "f64" .and. size(port%shape) == 0, "its port")
        call check(.not. meshc_input(s, 0, port), "an input before the first")
        call check(.not. meshc_output(s, 10, port), "an output after the last")

        call meshc_give(s, "f32", reshape([(i + 0.1_c_double, i=1, 6)], [3, 2]))
        call meshc_give(s, "f64", 0.1_c_double)
        call meshc_give(s, "i8", [-1_c_int8_t, 2_c_int8_t])
        call meshc_give(s, "i16", [-300_c_int16_t, 4_c_int16_t])
        call meshc_give(s, "i32", none)
        call meshc_give(s, "i64  ", [2_c_int64_t**40, 6_c_int64_t])
        call meshc_give(s, "u8", [-1_c_int8_t, 7_c_int8_t], as=MESHC_U8)
        call meshc_give(s, "flags", [.true._c_bool, .false._c_bool])
        call meshc_give(s, "mask", [.false., .true., .true.])
        call ok(meshc_run(s))
        call check(index(meshc_notice(s, 1), "from f64 to f32") > 0, "the notice")
        call check(meshc_notice(s, 2) == "", "a second notice")
        call ok(meshc_result(s, "f32", wide))
        call check(all([wide] == [(real(i + 0.1_c_double, c_float), i=1, 6)]), "f32")
        call ok(meshc_result(s, "f64", scalar))
        call ok(meshc_result(s, "i8", i8))
        call ok(meshc_result(s, "i16", i16))
        call ok(meshc_result(s, "i32", none))
        call ok(meshc_result(s, "i64", i64))
        call check(scalar == 0.1_c_double .and. all(i8 == [-1, 2]) .and. all(i16 == [-300, 4]) &
                   .and. all(i64 == [2_c_int64_t**40, 6_c_int64_t]), "numbers")
        call ok(meshc_result(s, "flags", flags))
        call ok(meshc_result(s, "unmasked", unmasked))
        call check(logical(flags(1) .and. .not. flags(2)) .and. &
                   all(unmasked .eqv. [.true., .false., .false.]), "truth values")
        call fails(meshc_result(s, "u8", i8), MESHC_USAGE, "is u8(2) in Fortran's order, but")
        call ok(meshc_result(s, "u8", i8, as=MESHC_U8))
        call check(all(i8 == [-1, 7]), "u8")

        call fails(meshc_run(s), MESHC_REFUSED, "is missing")
        call meshc_give(s, "u8", i8, as=MESHC_U64)
        call fails(meshc_run(s), MESHC_REFUSED, "no element type")
        call meshc_close(s)
        call fails(meshc_run(s), MESHC_USAGE, "NULL")
        call meshc_close(s)
    end subroutine

    ! turn.meshir gives y = 2 * transpose(x), for the model's x[rows,3].
    subroutine check_whole_arrays()
        real :: framed(0:4, 0:5), y(0:5, 3), turned(3, 4)
        integer(c_int64_t), allocatable :: extents(:)

        call fails(meshc_open("none.onnx", MPI_COMM_WORLD, s), MESHC_REFUSED, "none.onnx")
        call ok(meshc_open("turn.meshir", MPI_COMM_WORLD, s, ["--split=data"]))
        framed = reshape([(real(i), i=1, 30)], [5, 6])
        y = -1
        if (rank == 0) call meshc_give(s, "x", framed(1:3, 1:4))
        call ok(meshc_run(s))
        call check(meshc_result_shape(s, "y", extents) .eqv. rank == 0, "who has the result")
        if (rank == 0) then
            call check(all(extents == [4, 3]), "its shape")
            call fails(meshc_result(s, "y", turned), MESHC_USAGE, &
                       "is f32(4,3) in Fortran's order, but the array is f32(3,4)")
            call ok(meshc_result(s, "y", y(1:4, :)))
            call check(all(y(1:4, :) == 2*transpose(framed(1:3, 1:4))) .and. &
                       all(y(0:5:5, :) == -1), "sections")
        else
            call fails(meshc_result(s, "y", y), MESHC_USAGE, "this rank has no result")
        end if
        call meshc_give(s, "x", transpose(framed(1:3, 1:4)))
        call fails(meshc_run(s), MESHC_REFUSED, "must be f32[rows,3]")
        call ok(meshc_reset(s))
        call meshc_close(s)
    end subroutine

    ! Parts count from the array's first axis, even if the others are left out.
    subroutine check_tiles()
        real :: x(3, 4), y(4, 2 - rank)

        x = reshape([(real(i), i=1, 12)], [3, 4])
        call ok(meshc_open("turn.meshir", MPI_COMM_WORLD, s, &
                           tiles=[meshc_tile("x", [2]), meshc_tile("y", [1, 2])]))
        do i = 1, 2
            call meshc_give(s, "x", i*x(1 + 2*rank:2 + rank, :))
            call ok(meshc_run(s))
            call ok(meshc_result(s, "y", y))
            call check(all(y == 2*i*transpose(x(1 + 2*rank:2 + rank, :))), "tiles")
        end do
        call meshc_close(s)
        call ok(meshc_open("turn.meshir", MPI_COMM_WORLD, s, tiles=[meshc_tile("x", [1, 1, 2])]))
        call meshc_give(s, "x", x)
        call fails(meshc_run(s), MESHC_REFUSED, "so it has no axis")
        call meshc_close(s)
    end subroutine
end program
