! meshc for Fortran 2018. Compile this file with your program, by the mpifort of meshc's MPI, and
! link with -lmeshc. meshc.h says what each call does.
!
! Fortran lists an array's axes in the opposite order to the model: u(nx, ny) is the model's
! [ny, nx], with the same elements in the same places. In the module `meshc`, every shape and every
! count of tiles is in Fortran's order. Only the library's messages are in the model's.

! meshc.h as it is: strings end with c_null_char, indices start at 0, and axes are in the model's
! order. It is for those who must spare the copies that the module `meshc` makes.
module meshc_c
    use, intrinsic :: iso_c_binding, only: c_char, c_int, c_ptr, c_size_t
    implicit none
    private :: c_char, c_int, c_ptr, c_size_t

    integer(c_int), parameter :: MESHC_OK = 0, MESHC_REFUSED = 1, MESHC_USAGE = 2, &
        MESHC_FAILED = 3, MESHC_LOST = 5
    integer(c_int), parameter :: MESHC_UNKNOWN = 0, MESHC_F32 = 1, MESHC_U8 = 2, MESHC_I8 = 3, &
        MESHC_U16 = 4, MESHC_I16 = 5, MESHC_I32 = 6, MESHC_I64 = 7, MESHC_BOOL = 9, &
        MESHC_F16 = 10, MESHC_F64 = 11, MESHC_U32 = 12, MESHC_U64 = 13, MESHC_BF16 = 16
    integer, parameter :: MESHC_NO_MPI = -1

    type, bind(c) :: c_meshc_tensor
        type(c_ptr) :: name
        integer(c_int) :: type, n_axes
        type(c_ptr) :: shape, data
    end type

    type, bind(c) :: c_meshc_port
        type(c_ptr) :: name
        integer(c_int) :: type, n_axes
        type(c_ptr) :: shape, symbols
        integer(c_int) :: optional
    end type

    interface
        type(c_ptr) function c_meshc_version() bind(c, name="meshc_version")
            import
        end function

        type(c_ptr) function c_meshc_error() bind(c, name="meshc_error")
            import
        end function

        integer(c_int) function c_meshc_open(path, comm, options, session) &
                bind(c, name="meshc_open")
            import
            character(kind=c_char), intent(in) :: path(*)
            integer(c_int), value :: comm
            type(c_ptr), intent(in) :: options(*)
            type(c_ptr), intent(out) :: session
        end function

        subroutine c_meshc_close(session) bind(c, name="meshc_close")
            import
            type(c_ptr), value :: session
        end subroutine

        type(c_ptr) function c_meshc_input(session, index) bind(c, name="meshc_input")
            import
            type(c_ptr), value :: session
            integer(c_size_t), value :: index
        end function

        type(c_ptr) function c_meshc_output(session, index) bind(c, name="meshc_output")
            import
            type(c_ptr), value :: session
            integer(c_size_t), value :: index
        end function

        type(c_ptr) function c_meshc_notice(session, index) bind(c, name="meshc_notice")
            import
            type(c_ptr), value :: session
            integer(c_size_t), value :: index
        end function

        integer(c_int) function c_meshc_run(session, inputs, n_inputs) bind(c, name="meshc_run")
            import
            type(c_ptr), value :: session
            type(c_meshc_tensor), intent(in) :: inputs(*)
            integer(c_size_t), value :: n_inputs
        end function

        type(c_ptr) function c_meshc_result(session, name) bind(c, name="meshc_result")
            import
            type(c_ptr), value :: session
            character(kind=c_char), intent(in) :: name(*)
        end function

        integer(c_int) function c_meshc_reset(session) bind(c, name="meshc_reset")
            import
            type(c_ptr), value :: session
        end function
    end interface
end module

! Strings lose their trailing blanks, and indices start at 1. Arrays are copied in and out, so they
! may be sections or expressions, and need no TARGET.
module meshc
    use, intrinsic :: iso_c_binding
    use mpi_f08, only: MPI_Comm
    use meshc_c
    implicit none
    private

    public :: MESHC_OK, MESHC_REFUSED, MESHC_USAGE, MESHC_FAILED, MESHC_LOST, MESHC_NO_MPI
    public :: MESHC_UNKNOWN, MESHC_F32, MESHC_U8, MESHC_I8, MESHC_U16, MESHC_I16, MESHC_I32, &
        MESHC_I64, MESHC_BOOL, MESHC_F16, MESHC_F64, MESHC_U32, MESHC_U64, MESHC_BF16
    public :: meshc_session, meshc_port, meshc_tiling
    public :: meshc_version, meshc_error, meshc_tile, meshc_open, meshc_close, meshc_input, &
        meshc_output, meshc_notice, meshc_give, meshc_run, meshc_result, meshc_result_shape, &
        meshc_reset

    ! By type; blank or 0 for a number that is none.
    character(*), parameter :: TYPE_NAMES(16) = [character(4) :: "f32", "u8", "i8", "u16", "i16", &
        "i32", "i64", "", "bool", "f16", "f64", "u32", "u64", "", "", "bf16"]
    integer, parameter :: TYPE_BYTES(16) = [4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2]

    type :: given_input
        character(kind=c_char), allocatable :: name(:)
        integer(c_int) :: type = MESHC_UNKNOWN
        integer(c_int64_t), allocatable :: shape(:) ! In the model's order.
        integer(c_int64_t), allocatable :: words(:) ! The data; kept for the next run's.
    end type

    type :: meshc_session
        type(c_ptr) :: handle = c_null_ptr ! For the calls of meshc_c.
        character(:), allocatable, private :: error
        type(given_input), allocatable, private :: inputs(:)
        integer, private :: n_inputs = 0
    end type

    type :: meshc_port
        character(:), allocatable :: name
        integer :: type = MESHC_UNKNOWN
        integer :: n_axes = -1                      ! -1 if unknown.
        integer(c_int64_t), allocatable :: shape(:) ! Of the whole array; -1 where it is not fixed.
        character(:), allocatable :: symbols(:)     ! By axis: a symbolic dimension's name, or blank.
        logical :: optional = .false.
    end type

    type :: meshc_tiling
        character(:), allocatable, private :: option
    end type

    ! status = meshc_open(path, comm, session [, options] [, tiles])
    ! `comm` is a communicator of `use mpi` or `use mpi_f08`, or MESHC_NO_MPI.
    interface meshc_open
        module procedure open_on_integer, open_on_comm
    end interface

    ! call meshc_give(session, name, array [, as])
    ! Copies an input for the next meshc_run, which reports whatever is wrong with it. With `as`,
    ! integers hold the bits of a type of their size that Fortran lacks, such as MESHC_U8.
    interface meshc_give
        module procedure give_f32, give_f64, give_i8, give_i16, give_i32, give_i64, give_bool, &
            give_logical
    end interface

    ! status = meshc_result(session, name, array [, as])
    ! Copies an output of the latest run. MESHC_USAGE if this rank has none, or if the array has
    ! another shape or type; but an f32 output also goes into an array of doubles.
    interface meshc_result
        module procedure take_f32, take_f64, take_i8, take_i16, take_i32, take_i64, take_bool, &
            take_logical
    end interface

    interface
        integer(c_size_t) function strlen(text) bind(c)
            import
            type(c_ptr), value :: text
        end function

        type(c_ptr) function memcpy(to, from, bytes) bind(c)
            import
            type(c_ptr), value :: to, from
            integer(c_size_t), value :: bytes
        end function
    end interface

contains

    ! ---- Strings

    function to_c(text) result(letters)
        character(*), intent(in) :: text
        character(kind=c_char) :: letters(len_trim(text) + 1)
        letters = transfer(trim(text)//c_null_char, letters)
    end function

    ! Empty for NULL.
    function from_c(address) result(text)
        type(c_ptr), intent(in) :: address
        character(:), allocatable :: text
        character(kind=c_char), pointer :: letters(:)
        integer :: i
        text = ""
        if (.not. c_associated(address)) return
        call c_f_pointer(address, letters, [strlen(address)])
        text = repeat(" ", size(letters))
        do i = 1, size(letters)
            text(i:i) = letters(i)
        end do
    end function

    function joined(numbers, between) result(text)
        integer(c_int64_t), intent(in) :: numbers(:)
        character(*), intent(in) :: between
        character(:), allocatable :: text
        character(20) :: digits
        integer :: i
        text = ""
        do i = 1, size(numbers)
            write (digits, "(i0)") numbers(i)
            if (i > 1) text = text//between
            text = text//trim(digits)
        end do
    end function

    function meshc_version() result(text)
        character(:), allocatable :: text
        text = from_c(c_meshc_version())
    end function

    ! The message of the session's latest failure, also one in meshc_open.
    function meshc_error(session) result(text)
        type(meshc_session), intent(in) :: session
        character(:), allocatable :: text
        text = ""
        if (allocated(session%error)) text = session%error
    end function

    ! Empty after the last. After meshc_open has failed, they are those of that call.
    function meshc_notice(session, index) result(text)
        type(meshc_session), intent(in) :: session
        integer, intent(in) :: index
        character(:), allocatable :: text
        text = from_c(c_meshc_notice(session%handle, int(index - 1, c_size_t)))
    end function

    subroutine keep_error(session, status)
        type(meshc_session), intent(inout) :: session
        integer, intent(in) :: status
        if (status /= MESHC_OK) session%error = from_c(c_meshc_error())
    end subroutine

    ! ---- Sessions

    ! Every rank gives or gets its own tile of the array `name`, whose axis i is cut into parts(i).
    ! Ranks count through the tiles as elements do through an array: the first axis fastest.
    function meshc_tile(name, parts) result(tiling)
        character(*), intent(in) :: name
        integer, intent(in) :: parts(:)
        type(meshc_tiling) :: tiling
        tiling%option = "--tile="//trim(name)//"=...x"// &
                        joined(int([1, parts(size(parts):1:-1)], c_int64_t), "x")
    end function

    integer function open_on_integer(path, comm, session, options, tiles) result(status)
        character(*), intent(in) :: path
        integer, intent(in) :: comm
        type(meshc_session), intent(out) :: session
        character(*), intent(in), optional :: options(:)
        type(meshc_tiling), intent(in), optional :: tiles(:)
        character(:), allocatable :: words
        character(kind=c_char), allocatable, target :: letters(:)
        type(c_ptr), allocatable :: starts(:)
        integer :: i
        words = ""
        if (present(options)) then
            do i = 1, size(options)
                if (options(i) /= "") words = words//c_null_char//trim(options(i))
            end do
        end if
        if (present(tiles)) then
            do i = 1, size(tiles)
                if (allocated(tiles(i)%option)) words = words//c_null_char//tiles(i)%option
            end do
        end if
        allocate (letters, source=to_c(words))
        allocate (starts(0))
        do i = 1, len(words)
            if (letters(i) == c_null_char) starts = [starts, c_loc(letters(i + 1))]
        end do
        status = c_meshc_open(to_c(path), int(comm, c_int), [starts, c_null_ptr], session%handle)
        call keep_error(session, status)
    end function

    integer function open_on_comm(path, comm, session, options, tiles) result(status)
        character(*), intent(in) :: path
        type(MPI_Comm), intent(in) :: comm
        type(meshc_session), intent(out) :: session
        character(*), intent(in), optional :: options(:)
        type(meshc_tiling), intent(in), optional :: tiles(:)
        status = open_on_integer(path, int(comm%MPI_VAL), session, options, tiles)
    end function

    subroutine meshc_close(session)
        type(meshc_session), intent(inout) :: session
        call c_meshc_close(session%handle)
        session%handle = c_null_ptr
        session%n_inputs = 0
        if (allocated(session%inputs)) deallocate (session%inputs)
    end subroutine

    integer function meshc_reset(session) result(status)
        type(meshc_session), intent(inout) :: session
        status = c_meshc_reset(session%handle)
        call keep_error(session, status)
    end function

    ! ---- Ports

    function reversed_shape(address, n_axes) result(extents)
        type(c_ptr), intent(in) :: address
        integer(c_int), intent(in) :: n_axes
        integer(c_int64_t) :: extents(max(n_axes, 0))
        integer(c_int64_t), pointer :: in_model(:)
        if (n_axes <= 0) return
        call c_f_pointer(address, in_model, [n_axes])
        extents = in_model(n_axes:1:-1)
    end function

    logical function read_port(address, port) result(exists)
        type(c_ptr), intent(in) :: address
        type(meshc_port), intent(out) :: port
        type(c_meshc_port), pointer :: from
        type(c_ptr), pointer :: symbols(:)
        integer :: i, n, longest
        exists = c_associated(address)
        if (.not. exists) return
        call c_f_pointer(address, from)
        port%name = from_c(from%name)
        port%type = from%type
        port%n_axes = from%n_axes
        port%shape = reversed_shape(from%shape, from%n_axes)
        port%optional = from%optional /= 0
        n = size(port%shape)
        call c_f_pointer(from%symbols, symbols, [n])
        longest = 0
        do i = 1, n
            longest = max(longest, len(from_c(symbols(i))))
        end do
        allocate (character(longest) :: port%symbols(n))
        do i = 1, n
            port%symbols(i) (:) = from_c(symbols(n + 1 - i))
        end do
    end function

    ! False after the last.
    logical function meshc_input(session, index, port) result(exists)
        type(meshc_session), intent(in) :: session
        integer, intent(in) :: index
        type(meshc_port), intent(out) :: port
        exists = read_port(c_meshc_input(session%handle, int(index - 1, c_size_t)), port)
    end function

    logical function meshc_output(session, index, port) result(exists)
        type(meshc_session), intent(in) :: session
        integer, intent(in) :: index
        type(meshc_port), intent(out) :: port
        exists = read_port(c_meshc_output(session%handle, int(index - 1, c_size_t)), port)
    end function

    ! ---- Running

    ! `as` if it is given and has the size of `own`; MESHC_UNKNOWN if it has not.
    integer(c_int) function chosen_type(own, as)
        integer(c_int), intent(in) :: own
        integer(c_int), intent(in), optional :: as
        chosen_type = own
        if (.not. present(as)) return
        chosen_type = MESHC_UNKNOWN
        if (as < 1 .or. as > size(TYPE_BYTES)) return
        if (TYPE_BYTES(as) == TYPE_BYTES(own)) chosen_type = as
    end function

    ! NULL for an array without elements, which has no address.
    type(c_ptr) function address_of(array)
        type(*), intent(in), target :: array(..)
        address_of = c_null_ptr
        if (size(array, kind=c_int64_t) > 0) address_of = c_loc(array)
    end function

    subroutine copy_elements(to, from, type, extents)
        type(c_ptr), intent(in) :: to, from
        integer(c_int), intent(in) :: type
        integer(c_int64_t), intent(in) :: extents(:)
        type(c_ptr) :: ignored
        if (c_associated(to) .and. c_associated(from)) &
            ignored = memcpy(to, from, int(TYPE_BYTES(type)*product(extents), c_size_t))
    end subroutine

    subroutine add_input(session)
        type(meshc_session), intent(inout) :: session
        type(given_input), allocatable :: more(:)
        if (.not. allocated(session%inputs)) allocate (session%inputs(4))
        if (session%n_inputs == size(session%inputs)) then
            allocate (more(2*session%n_inputs))
            more(:session%n_inputs) = session%inputs
            call move_alloc(more, session%inputs)
        end if
        session%n_inputs = session%n_inputs + 1
    end subroutine

    ! An input for which there is no memory is left without data, so that all ranks refuse the run.
    subroutine give(session, name, type, extents, data)
        type(meshc_session), intent(inout), target :: session
        character(*), intent(in) :: name
        integer(c_int), intent(in) :: type
        integer(c_int64_t), intent(in) :: extents(:)
        type(c_ptr), intent(in) :: data
        type(given_input), pointer :: input
        integer(c_int64_t) :: n_words
        integer :: failure
        call add_input(session)
        input => session%inputs(session%n_inputs)
        input%name = to_c(name)
        input%type = type
        input%shape = extents(size(extents):1:-1)
        if (type == MESHC_UNKNOWN .or. any(extents < 0)) return
        n_words = (TYPE_BYTES(type)*product(extents) + 7)/8
        if (allocated(input%words)) then
            if (size(input%words, kind=c_int64_t) /= n_words) deallocate (input%words)
        end if
        if (.not. allocated(input%words)) allocate (input%words(n_words), stat=failure)
        if (allocated(input%words)) call copy_elements(address_of(input%words), data, type, extents)
    end subroutine

    ! Collective. Runs the model on what has been given since the last run, and forgets that.
    integer function meshc_run(session) result(status)
        type(meshc_session), intent(inout), target :: session
        type(c_meshc_tensor) :: tensors(session%n_inputs)
        type(given_input), pointer :: input
        integer :: i
        do i = 1, size(tensors)
            input => session%inputs(i)
            tensors(i) = c_meshc_tensor(c_loc(input%name), input%type, size(input%shape), &
                                        address_of(input%shape), c_null_ptr)
            if (allocated(input%words)) tensors(i)%data = address_of(input%words)
        end do
        status = c_meshc_run(session%handle, tensors, size(tensors, kind=c_size_t))
        session%n_inputs = 0
        call keep_error(session, status)
    end function

    ! ---- Results

    function find_result(session, name) result(tensor)
        type(meshc_session), intent(in) :: session
        character(*), intent(in) :: name
        type(c_meshc_tensor), pointer :: tensor
        type(c_ptr) :: address
        address = c_meshc_result(session%handle, to_c(name))
        tensor => null()
        if (c_associated(address)) call c_f_pointer(address, tensor)
    end function

    ! Whether this rank has that output of the latest run; if so, `extents` is its shape.
    logical function meshc_result_shape(session, name, extents) result(exists)
        type(meshc_session), intent(in) :: session
        character(*), intent(in) :: name
        integer(c_int64_t), allocatable, intent(out) :: extents(:)
        type(c_meshc_tensor), pointer :: tensor
        tensor => find_result(session, name)
        exists = associated(tensor)
        if (exists) extents = reversed_shape(tensor%shape, tensor%n_axes)
    end function

    function array_text(type, extents) result(text)
        integer(c_int), intent(in) :: type
        integer(c_int64_t), intent(in) :: extents(:)
        character(:), allocatable :: text
        text = "an unknown type "
        if (type >= 1 .and. type <= size(TYPE_NAMES)) text = trim(TYPE_NAMES(type))
        text = text//"("//joined(extents, ",")//")"
    end function

    ! Sets `tensor` to the output, if it has that type and shape.
    integer function match_result(session, name, type, extents, tensor) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int), intent(in) :: type
        integer(c_int64_t), intent(in) :: extents(:)
        type(c_meshc_tensor), pointer, intent(out) :: tensor
        integer(c_int64_t), allocatable :: found(:)
        status = MESHC_USAGE
        tensor => find_result(session, name)
        if (.not. associated(tensor)) then
            session%error = 'this rank has no result "'//trim(name)//'"; the outputs of a run '// &
                            "that has succeeded are on rank 0, unless they are tiled"
            return
        end if
        found = reversed_shape(tensor%shape, tensor%n_axes)
        if (tensor%type == type .and. size(found) == size(extents)) then
            if (all(found == extents)) status = MESHC_OK
        end if
        if (status /= MESHC_OK) session%error = 'the result "'//trim(name)//'" is '// &
            array_text(tensor%type, found)//" in Fortran's order, but the array is "// &
            array_text(type, extents)
    end function

    integer function take(session, name, type, extents, data) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int), intent(in) :: type
        integer(c_int64_t), intent(in) :: extents(:)
        type(c_ptr), intent(in) :: data
        type(c_meshc_tensor), pointer :: tensor
        status = match_result(session, name, type, extents, tensor)
        if (status == MESHC_OK) call copy_elements(data, tensor%data, type, extents)
    end function

    ! ---- The same for each type

    subroutine give_f32(session, name, array)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        real(c_float), intent(in), contiguous, target :: array(..)
        call give(session, name, MESHC_F32, shape(array, c_int64_t), address_of(array))
    end subroutine

    subroutine give_f64(session, name, array)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        real(c_double), intent(in), contiguous, target :: array(..)
        call give(session, name, MESHC_F64, shape(array, c_int64_t), address_of(array))
    end subroutine

    subroutine give_i8(session, name, array, as)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int8_t), intent(in), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        call give(session, name, chosen_type(MESHC_I8, as), shape(array, c_int64_t), &
                  address_of(array))
    end subroutine

    subroutine give_i16(session, name, array, as)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int16_t), intent(in), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        call give(session, name, chosen_type(MESHC_I16, as), shape(array, c_int64_t), &
                  address_of(array))
    end subroutine

    subroutine give_i32(session, name, array, as)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int32_t), intent(in), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        call give(session, name, chosen_type(MESHC_I32, as), shape(array, c_int64_t), &
                  address_of(array))
    end subroutine

    subroutine give_i64(session, name, array, as)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int64_t), intent(in), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        call give(session, name, chosen_type(MESHC_I64, as), shape(array, c_int64_t), &
                  address_of(array))
    end subroutine

    subroutine give_bool(session, name, array)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        logical(c_bool), intent(in), contiguous, target :: array(..)
        call give(session, name, MESHC_BOOL, shape(array, c_int64_t), address_of(array))
    end subroutine

    subroutine give_logical(session, name, array)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        logical, intent(in), contiguous, target :: array(..)
        logical, pointer :: elements(:)
        logical(c_bool), allocatable, target :: bytes(:)
        allocate (bytes(max(size(array, kind=c_int64_t), 0_c_int64_t)))
        if (size(bytes, kind=c_int64_t) > 0) then
            call c_f_pointer(c_loc(array), elements, shape(bytes, c_int64_t))
            bytes(:) = elements
        end if
        call give(session, name, MESHC_BOOL, shape(array, c_int64_t), address_of(bytes))
    end subroutine

    integer function take_f32(session, name, array) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        real(c_float), intent(inout), contiguous, target :: array(..)
        status = take(session, name, MESHC_F32, shape(array, c_int64_t), address_of(array))
    end function

    integer function take_f64(session, name, array) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        real(c_double), intent(inout), contiguous, target :: array(..)
        type(c_meshc_tensor), pointer :: tensor
        real(c_float), pointer :: from(:)
        real(c_double), pointer :: to(:)
        integer(c_int) :: type
        type = MESHC_F64
        tensor => find_result(session, name)
        if (associated(tensor)) type = merge(MESHC_F32, MESHC_F64, tensor%type == MESHC_F32)
        status = match_result(session, name, type, shape(array, c_int64_t), tensor)
        if (status /= MESHC_OK .or. size(array, kind=c_int64_t) == 0) return
        if (type == MESHC_F64) then
            call copy_elements(c_loc(array), tensor%data, type, shape(array, c_int64_t))
        else
            call c_f_pointer(tensor%data, from, [size(array, kind=c_int64_t)])
            call c_f_pointer(c_loc(array), to, [size(array, kind=c_int64_t)])
            to = from
        end if
    end function

    integer function take_i8(session, name, array, as) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int8_t), intent(inout), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        status = take(session, name, chosen_type(MESHC_I8, as), shape(array, c_int64_t), &
                      address_of(array))
    end function

    integer function take_i16(session, name, array, as) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int16_t), intent(inout), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        status = take(session, name, chosen_type(MESHC_I16, as), shape(array, c_int64_t), &
                      address_of(array))
    end function

    integer function take_i32(session, name, array, as) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int32_t), intent(inout), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        status = take(session, name, chosen_type(MESHC_I32, as), shape(array, c_int64_t), &
                      address_of(array))
    end function

    integer function take_i64(session, name, array, as) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        integer(c_int64_t), intent(inout), contiguous, target :: array(..)
        integer(c_int), intent(in), optional :: as
        status = take(session, name, chosen_type(MESHC_I64, as), shape(array, c_int64_t), &
                      address_of(array))
    end function

    integer function take_bool(session, name, array) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        logical(c_bool), intent(inout), contiguous, target :: array(..)
        status = take(session, name, MESHC_BOOL, shape(array, c_int64_t), address_of(array))
    end function

    integer function take_logical(session, name, array) result(status)
        type(meshc_session), intent(inout) :: session
        character(*), intent(in) :: name
        logical, intent(inout), contiguous, target :: array(..)
        type(c_meshc_tensor), pointer :: tensor
        integer(c_int8_t), pointer :: from(:)
        logical, pointer :: to(:)
        status = match_result(session, name, MESHC_BOOL, shape(array, c_int64_t), tensor)
        if (status /= MESHC_OK .or. size(array, kind=c_int64_t) == 0) return
        call c_f_pointer(tensor%data, from, [size(array, kind=c_int64_t)])
        call c_f_pointer(c_loc(array), to, [size(array, kind=c_int64_t)])
        to = from /= 0
    end function
end module
