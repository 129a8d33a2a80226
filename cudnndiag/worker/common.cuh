// What the kernels of every operation share. The structs are mirrored in launches.py.

typedef long long i64;
typedef unsigned long long u64;

enum { F16, BF16, F32, F64, I8, U8, I32 };

// Bytes that changed where none should, by place. `first` is stored inverted, so that a cleared one means "none".
struct Strays {
    u64 count[8], first[8];
};

struct Scan {
    Strays *strays;
    const unsigned char *data;
    i64 first, count, poison, slot;
};

#define EACH(i, count) \
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (i64)blockDim.x)

static __device__ u64 mix(u64 v) {
    v = (v ^ (v >> 31)) * 0x9E3779B97F4A7C15ULL;
    v = (v ^ (v >> 29)) * 0xD1B54A32D192ED03ULL;
    return v ^ (v >> 32);
}

static __device__ i64 take(i64 &rest, i64 size) {
    i64 quotient = rest / size, digit = rest - quotient * size;
    rest = quotient;
    return digit;
}

// Doubles that are not negative order as their bits do.
static __device__ void raise_to(u64 *most, double v) {
    if (v > 0) atomicMax(most, (u64)__double_as_longlong(v));
}

static __device__ void add_to(u64 *total, u64 count) {
    if (count) atomicAdd(total, count);
}

static __device__ void report(const Scan &scan, u64 count, i64 first) {
    if (!count) return;
    atomicAdd(&scan.strays->count[scan.slot], count);
    atomicMax(&scan.strays->first[scan.slot], ~(u64)first);
}

// Counts the bytes that are no longer poison.
extern "C" __global__ void scan_poison(Scan scan) {
    u64 count = 0;
    i64 first = 0;
    EACH(i, scan.count)
        if (scan.data[scan.first + i] != scan.poison && !count++) first = scan.first + i;
    report(scan, count, first);
}
