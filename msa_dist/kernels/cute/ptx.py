"""Single instructions, on plain integer addresses: Int64 in global memory and Int32 in shared memory.

A function here that lacks `@cute.jit` runs at compile time, so its Python loops unroll.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint32, cute, select_

WARP_GROUP = 128


def _emit(code: str, *inputs: Any, results: Sequence[type] = (), when: Boolean | None = None) -> Any:
    """`%n` is the nth of `results` followed by `inputs`."""
    names = [f"{{$w{n}}}" for n in range(len(results))] + [f"{{$r{n}}}" for n in range(len(inputs))]
    if when is not None:
        code = f"{{ .reg .pred p; setp.ne.s32 p, {{$r{len(inputs)}}}, 0; @p {code} }}"
        inputs = (*inputs, Int32(when))
    for number, name in reversed(list(enumerate(names))):
        code = code.replace(f"%{number}", name)
    return cute.arch.inline_ptx(code, write_only_types=list(results), read_only_args=list(inputs))


def divide(value: Int32, divisor: int | Int32) -> tuple[Int32, Int32]:
    """`divmod` for a value that is not negative, which spares the correction of signs."""
    return Int32(Uint32(value) // Uint32(divisor)), Int32(Uint32(value) % Uint32(divisor))


def choose(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    return type(if_true)(select_(condition, if_true, type(if_true)(if_false)))


def element(array: Int64, index: Int32, size: int = 4) -> Int64:
    return array + Int64(index) * size


def load(address: Int64, offset: int = 0, dtype: type = Int32) -> Any:
    """From memory that no kernel in flight writes."""
    return _emit(f"ld.global.nc.b32 %0, [%1+{offset}];", address, results=[dtype])


def load_acquire(address: Int64) -> Int32:
    return _emit("ld.acquire.gpu.global.b32 %0, [%1];", address, results=[Int32])


def store_release(address: Int64, value: Int32, when: Boolean) -> None:
    _emit("st.release.gpu.global.b32 [%0], %1;", address, value, when=when)


def _vector(count: int, first: int) -> tuple[str, str]:
    registers = ", ".join(f"%{first + n}" for n in range(count))
    return ("", registers) if count == 1 else (f".v{count}", f"{{{registers}}}")


def store(address: Int64, offset: int, words: Sequence[Any], when: Boolean) -> None:
    """Marked as streaming, so that it leaves L2 to the queries that other tasks will read again."""
    width, registers = _vector(len(words), 1)
    _emit(f"st.global.cs{width}.b32 [%0+{offset}], {registers};", address, *words, when=when)


def store_float16(address: Int64, offset: int, value: Float32, when: Boolean) -> None:
    half = cute.arch.inline_ptx(
        "cvt.rn.f16.f32 {$w0}, {$r0};", write_only_types=[cute.Int16], read_only_args=[value]
    )
    _emit(f"st.global.b16 [%0+{offset}], %1;", address, half, when=when)


def add(address: Int64, offset: int, values: Sequence[Float32]) -> None:
    """It takes no predicate, which would become a branch and cost the kernel its uniform registers."""
    width, registers = _vector(len(values), 1)
    _emit(f"red.relaxed.gpu.global.add{width}.f32 [%0+{offset}], {registers};", address, *values)


def add_float16(address: Int64, offset: int, words: Sequence[Int32]) -> None:
    """As `add`, for packed pairs."""
    width, registers = _vector(len(words), 1)
    _emit(f"red.relaxed.gpu.global.add.noftz{width}.f16x2 [%0+{offset}], {registers};", address, *words)


def take_ticket(counter: Int64) -> Int32:
    return _emit("atom.relaxed.gpu.global.add.s32 %0, [%1], 1;", counter, results=[Int32])


def load_shared(address: Int32, offset: int, dtype: type, count: int) -> Any:
    width, registers = _vector(count, 0)
    return _emit(f"ld.shared{width}.b32 {registers}, [%{count}+{offset}];", address, results=[dtype] * count)


def store_shared(address: Int32, offset: int, words: Sequence[Any], when: Boolean | None = None) -> None:
    width, registers = _vector(len(words), 1)
    _emit(f"st.shared{width}.b32 [%0+{offset}], {registers};", address, *words, when=when)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    _emit("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};", address, *words)


def load_matrices_transposed(address: Int32, offset: int) -> tuple[Int32, ...]:
    code = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{%0, %1, %2, %3}}, [%4+{offset}];"
    return _emit(code, address, results=[Int32] * 4)


def copy_async(target: Int32, offset: int, source: Int64, live: Boolean | None, size: int = 16) -> None:
    """Global to shared memory. Where not `live` it writes zeros and reads nothing.

    It takes no L2 cache hint, for which ptxas can emit an illegal instruction.
    """
    cache = "cg" if size == 16 else "ca"
    read = Int32(size) if live is None else choose(live, Int32(size), 0)
    _emit(f"cp.async.{cache}.shared.global [%0+{offset}], [%1], {size}, %2;", target, source, read)


def finish_copies() -> None:
    _emit("cp.async.wait_all;")


def _barrier(address: Int32) -> Any:
    return cute.make_ptr(Int64, address, cute.AddressSpace.smem, assumed_align=8)


def init_barrier(address: Int32, arrivals: int) -> None:
    cute.arch.mbarrier_init(_barrier(address), arrivals)


def wait(address: Int32, parity: Int32) -> None:
    cute.arch.mbarrier_wait(_barrier(address), parity)


def arrive(address: Int32, when: Boolean | None = None) -> None:
    _emit("mbarrier.arrive.shared.b64 _, [%0];", address, when=when)


def pass_barrier(number: Int32, threads: int, when: Boolean) -> None:
    """Counts towards a numbered barrier without waiting at it."""
    _emit(f"bar.arrive %0, {threads};", number, when=when)


def arrive_when_copied(address: Int32) -> None:
    _emit("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", address)


def publish_to_tensor_cores() -> None:
    """Needed between ordinary stores to shared memory and a wgmma that reads them."""
    cute.arch.fence_view_async_shared()


def pack(low: Float32, high: Float32, dtype: type) -> Int32:
    name = "bf16x2" if dtype is BFloat16 else "f16x2"
    return _emit(f"cvt.rn.{name}.f32 %0, %1, %2;", high, low, results=[Int32])


def unpack_float16(word: Int32) -> tuple[Float32, Float32]:
    code = "{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
    return _emit(code, word, results=[Float32, Float32])


def exp2(value: Float32) -> Float32:
    return _emit("ex2.approx.ftz.f32 %0, %1;", value, results=[Float32])


def log2(value: Float32) -> Float32:
    return _emit("lg2.approx.ftz.f32 %0, %1;", value, results=[Float32])


def reduce(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Four chains, so that each result has time to arrive before it is needed."""
    chains = list(values[:4])
    for number, value in enumerate(values[4:]):
        chains[number % 4] = combine(chains[number % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], combine(chains[0], chains[1])]
    return chains[0]


def largest_unless_negative(values: Sequence[Float32]) -> Float32:
    """The largest value, or any negative one if all are. Hopper has a maximum of three only for integers."""
    code = "{ .reg .s32 t; max.s32 t, %1, %2; max.s32 %0, t, %3; }"
    while len(values) > 1:
        values = [*values[3:], _emit(code, *[*values, values[0]][:3], results=[Float32])]
    return values[0]


def reduce_row(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Over these values of all four threads that share a row of an accumulator."""
    value = reduce(combine, values)
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value
