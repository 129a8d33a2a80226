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

static __device__ double decode(i64 type, u64 bits) {
    if (type == F64) return __longlong_as_double((i64)bits);
    if (type == F32) return __int_as_float((int)bits);
    if (type == BF16) return __int_as_float((int)(bits << 16));
    if (type == I8) return (signed char)bits;
    if (type != F16) return (int)bits;
    int exponent = (bits >> 10) & 31, fraction = bits & 1023;
    double size = exponent == 0 ? fraction / 16777216.0
                                : __int_as_float((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return bits >> 15 ? -size : size;
}

// The user may ask for a pointer that is not aligned even to its element.
static __device__ u64 load_bits(const char *data, i64 offset, i64 bytes) {
    const unsigned char *at = (const unsigned char *)data + offset * bytes;
    bool aligned = ((u64)at & (bytes - 1)) == 0;
    if (aligned && bytes == 2) return *(const unsigned short *)at;
    if (aligned && bytes == 4) return *(const unsigned *)at;
    u64 bits = 0;
    for (int i = 0; i < bytes; i++) bits |= (u64)at[i] << (8 * i);
    return bits;
}

static __device__ void store_bits(char *data, i64 offset, i64 bytes, u64 bits) {
    unsigned char *at = (unsigned char *)data + offset * bytes;
    bool aligned = ((u64)at & (bytes - 1)) == 0;
    if (aligned && bytes == 2) *(unsigned short *)at = (unsigned short)bits;
    else if (aligned && bytes == 4) *(unsigned *)at = (unsigned)bits;
    else for (int i = 0; i < bytes; i++) at[i] = (unsigned char)(bits >> (8 * i));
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
