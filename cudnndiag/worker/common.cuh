// What the kernels of every operation share: tensors, the scan for stray writes, and the comparison of a result with
// a reference value and its bound. verify/arguments.py mirrors the structs.
//
// Every kernel is a grid-stride loop that uses nothing of CUDA but atomics, so the tests also run them on a CPU.

typedef long long i64;
typedef unsigned long long u64;

#define EACH(i, count) \
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (i64)blockDim.x)

// Splits off the last digit of an index.
static __device__ i64 take(i64 &rest, i64 size) {
    i64 quotient = rest / size, digit = rest - quotient * size;
    rest = quotient;
    return digit;
}

static __device__ u64 mix(u64 v) {
    v = (v ^ (v >> 31)) * 0x9E3779B97F4A7C15ULL;
    v = (v ^ (v >> 29)) * 0xD1B54A32D192ED03ULL;
    return v ^ (v >> 32);
}

// ---- Tensors

enum { AXES = 5 };

struct Tensor {
    char *data;
    i64 size[AXES], stride[AXES], span;
    i64 bytes, exponent_bits, is_signed;  // its type, from core/dtypes.py. An integer has no exponent bits
    double lowest, highest;
    u64 poison;  // the bits of an element that nobody has written
    u64 seed;    // of an input's values
};

// A function of the address alone, so that gaps can get values too, and elements that share their memory agree.
static __device__ u64 random_at(const Tensor &t, i64 offset) { return mix(mix(t.seed) + (u64)offset); }

static __device__ i64 elements_of(const Tensor &t) { return t.size[0] * t.size[1] * t.size[2] * t.size[3] * t.size[4]; }

static __device__ i64 offset_of_element(const Tensor &t, i64 index) {
    i64 offset = 0;
    for (int axis = AXES - 1; axis >= 0; axis--) offset += take(index, t.size[axis]) * t.stride[axis];
    return offset;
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

// A float is read and written as a double with fewer bits: a double has 52 in its fraction, and a bias of 1023.
static __device__ double decode(const Tensor &t, u64 bits) {
    int width = 8 * t.bytes;
    bool negative = t.is_signed && bits >> (width - 1);
    if (!t.exponent_bits) return negative ? (i64)(bits | ~0ULL << (width - 1)) : (i64)bits;
    int fraction_bits = width - 1 - t.exponent_bits, all_ones = (1 << t.exponent_bits) - 1, bias = all_ones / 2;
    int exponent = (bits >> fraction_bits) & all_ones;
    u64 fraction = bits & ((1ULL << fraction_bits) - 1);
    bool is_special = exponent == all_ones && (t.exponent_bits != 4 || fraction == 7);  // e4m3 has no infinity
    u64 widened = is_special ? 2047 : exponent - bias + 1023;
    double size = exponent ? __longlong_as_double(widened << 52 | fraction << (52 - fraction_bits))
                           : ldexp((double)fraction, 1 - bias - fraction_bits);
    return negative ? -size : size;
}

// Rounds to the nearest. The value must be within the type's range.
static __device__ u64 encode(const Tensor &t, double value) {
    int width = 8 * t.bytes;
    if (!t.exponent_bits) return (u64)(i64)value & (~0ULL >> (64 - width));
    u64 bits = __double_as_longlong(value), sign = bits >> 63 << (width - 1), size = bits & (~0ULL >> 1);
    if (width == 64) return bits;
    if (!size) return sign;
    int fraction_bits = width - 1 - t.exponent_bits, bias = (1 << (t.exponent_bits - 1)) - 1;
    int dropped = 52 - fraction_bits;
    bool subnormal = size >> 52 <= 1023 - bias;
    if (subnormal) return sign | (u64)(ldexp(fabs(value), bias - 1 + fraction_bits) + 0.5);
    size -= (u64)(1023 - bias) << 52;
    return sign | (size + (1ULL << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
}

static __device__ double load(const Tensor &t, i64 offset) { return decode(t, load_bits(t.data, offset, t.bytes)); }

static __device__ void store(const Tensor &t, i64 offset, double value) {
    store_bits(t.data, offset, t.bytes, encode(t, value));
}

// Leaves its gaps alone.
extern "C" __global__ void poison_elements(Tensor t) {
    EACH(index, elements_of(t)) store_bits(t.data, offset_of_element(t, index), t.bytes, t.poison);
}

// ---- Bytes that changed where none should

enum { PLACES = 6 };

struct Strays {
    u64 count[PLACES];
    i64 first[PLACES];  // in bytes from the start of its buffer
};

struct Scan {
    Strays *strays;
    const unsigned char *data;
    i64 first, count, poison, place;
};

// What one thread has found.
struct Changes {
    u64 count;
    i64 first;
};

static __device__ void note_change(Changes &changes, i64 at) {
    if (!changes.count || at < changes.first) changes.first = at;
    changes.count++;
}

static __device__ void hand_in(const Scan &scan, const Changes &changes) {
    if (!changes.count) return;
    atomicAdd(&scan.strays->count[scan.place], changes.count);
    atomicMin(&scan.strays->first[scan.place], changes.first);
}

// Writes an element of an input or, with scan.strays, notes its bytes that no longer hold this value.
static __device__ void put_input(const Tensor &t, i64 offset, double value, const Scan &scan, Changes &changes) {
    if (!scan.strays) return store(t, offset, value);
    u64 changed = load_bits(t.data, offset, t.bytes) ^ encode(t, value);
    for (int i = 0; changed; i++, changed >>= 8)
        if (changed & 255) note_change(changes, offset * t.bytes + i);
}

extern "C" __global__ void scan_poison(Scan scan) {
    Changes changes = {};
    EACH(i, scan.count)
        if (scan.data[scan.first + i] != scan.poison) note_change(changes, scan.first + i);
    hand_in(scan, changes);
}

// ---- The comparison

// A reference is computed in items of at most this many elements. An element's number is ITEM times its item, plus its
// place in the item.
enum { ITEM = 32 };
// What is done with the reference: the result is compared with it; it is only looked at; it is written to the result.
enum { JUDGE, SURVEY, STORE };

// What one thread has found, and all together. Each bad element is counted once: as wrong, unwritten or nan.
struct Counts {
    u64 nonzero, wrong, elements, fractional, unwritten, nan, got_nonzero, checksum;
    double peak, max_error, widest_bound, most_used;
};

struct Tally : Counts {
    i64 first, low[AXES], high[AXES];  // of the bad elements: the first's number, and their indices on each axis
    i64 position[AXES];                // this and the rest are of the example
    double got, expected;
};

struct Comparison {
    Tensor result;
    Tally *tally;
    i64 action, first, count;  // `first` and `count` are of items
    i64 example;               // the number of an element to report, or -1
    double negligible;         // a result of less than this size counts as zero
    double step;               // if not 0: errors that are no whole number of these are counted as `fractional`
};

struct Expected {
    double value, bound;
    bool telling;  // a result of zero would not pass for it
};

static __device__ double clamp(const Tensor &t, double v) {
    if (v < t.lowest) return t.lowest;
    return v > t.highest ? t.highest : v;
}

static __device__ bool between_steps(double error, double step, double bound) {
    return error < 1e9 * step && fabs(error - (i64)(error / step + 0.5) * step) > bound;
}

static __device__ void note_bad(Tally *tally, const i64 *at, i64 number) {
    // A result can be wrong nearly everywhere, so the atomics are spared where they would change nothing.
    if (number < tally->first) atomicMin(&tally->first, number);
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        if (at[axis] < tally->low[axis]) atomicMin(&tally->low[axis], at[axis]);
        if (at[axis] > tally->high[axis]) atomicMax(&tally->high[axis], at[axis]);
    }
}

static __device__ i64 offset_at(const Tensor &t, const i64 *at) {
    return at[0] * t.stride[0] + at[1] * t.stride[1] + at[2] * t.stride[2] + at[3] * t.stride[3] + at[4] * t.stride[4];
}

// `shift` is how far the element lies from where its strides put it.
static __device__ void judge(const Comparison &c, const i64 *at, i64 number, const Expected &expected, Counts &counts, i64 shift = 0) {
    const Tensor &r = c.result;
    i64 offset = offset_at(r, at) + shift;
    if (c.action == STORE) return store(r, offset, expected.value);
    counts.elements++;
    counts.nonzero += expected.telling;
    counts.peak = fmax(counts.peak, fabs(expected.value));
    counts.widest_bound = fmax(counts.widest_bound, expected.bound);
    if (c.action == SURVEY) return;

    u64 bits = load_bits(r.data, offset, r.bytes);
    double got = decode(r, bits), error = fabs(clamp(r, got) - expected.value);
    counts.checksum += mix(mix(offset + 1) ^ (got == 0 ? 0 : bits));
    counts.got_nonzero += got != 0 && !(fabs(got) < c.negligible);
    bool may_overflow = fabs(expected.value) >= r.highest;
    bool is_number = may_overflow ? got == got : got - got == 0;
    bool right = is_number && error <= expected.bound;
    if (!right && bits == r.poison) counts.unwritten++;
    else if (!is_number) counts.nan++;
    else {
        counts.wrong += !right;
        counts.fractional += !right && between_steps(error, c.step, expected.bound);
        counts.max_error = fmax(counts.max_error, error);
        if (expected.bound > 0 && error > counts.most_used * expected.bound) counts.most_used = error / expected.bound;
    }
    if (!right) note_bad(c.tally, at, number);
    if (number != c.example) return;
    c.tally->got = got, c.tally->expected = expected.value;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) c.tally->position[axis] = at[axis];
}

static __device__ void add_to(u64 *total, u64 count) {
    if (count) atomicAdd(total, count);
}

// Doubles that are not negative order as their bits do.
static __device__ void raise_to(double *most, double v) {
    if (v > 0) atomicMax((i64 *)most, __double_as_longlong(v));
}

static __device__ void hand_in(Tally *tally, const Counts &counts) {
    add_to(&tally->nonzero, counts.nonzero);
    add_to(&tally->elements, counts.elements);
    add_to(&tally->wrong, counts.wrong);
    add_to(&tally->fractional, counts.fractional);
    add_to(&tally->unwritten, counts.unwritten);
    add_to(&tally->nan, counts.nan);
    add_to(&tally->got_nonzero, counts.got_nonzero);
    add_to(&tally->checksum, counts.checksum);
    raise_to(&tally->peak, counts.peak);
    raise_to(&tally->max_error, counts.max_error);
    raise_to(&tally->widest_bound, counts.widest_bound);
    raise_to(&tally->most_used, counts.most_used);
}
