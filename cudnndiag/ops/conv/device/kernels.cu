// Fills inputs, computes the reference and compares, all without cuDNN. The structs are mirrored in launches.py.
//
// Every kernel is a grid-stride loop that uses nothing of CUDA but atomics, so the tests also run them on a CPU.
// Every tensor has five axes here: 1-D and 2-D convolutions get leading spatial axes of size 1.

#include "common.cuh"

enum { FWD, DGRAD, WGRAD };
enum { TILE = 8 };  // channels that one thread sums, so that it loads their common operand once

struct Tensor {
    char *data;
    i64 size[5], stride[5], span, type, bytes;
    u64 seed, density;  // of its pattern; the density is out of 2^32
};

struct Conv {
    Tensor x, w, y;
    Tensor result, bias;  // `result` repeats x, w or y, with the seed of the pattern that beta scales
    i64 pass, groups, pad[3], stride[3], dilation[3], flip, relu, poison;
    double alpha, beta, lowest, highest, smallest;
};

struct Tally {
    u64 nonzero, peak, wrong, fractional, unwritten, nan, got_nonzero, max_error, checksum;
    u64 first, low[5], high[5];  // `first` and `low` are stored inverted, so that a cleared tally means "none"
    double got, expected;
    Strays strays;
};

// An item is up to `tile` elements of the result that differ only in their channel.
struct Chunk {
    int *sums;
    Tally *tally;
    i64 first, count, tile, lanes, slices, survey, only;
    double tolerance;
};

// A function of the address alone: gaps get values too, and overlapping elements agree.
static __device__ int pattern(const Tensor &t, i64 offset) {
    u64 random = mix(mix(t.seed) + (u64)offset);
    if ((random >> 32) >= t.density) return 0;
    return (random & 1) || t.type == U8 ? 1 : -1;
}

static __device__ u64 encode(const Tensor &t, int value) {
    u64 sign = value < 0 ? 1ULL << (8 * t.bytes - 1) : 0;
    if (t.type >= I8 || value == 0) return (u64)(i64)value & (~0ULL >> (64 - 8 * t.bytes));
    return sign | (t.type == F16 ? 0x3C00 : t.type == BF16 ? 0x3F80 : t.type == F32 ? 0x3F800000 : 0x3FFULL << 52);
}

static __device__ u64 load(const Tensor &t, i64 offset) { return load_bits(t.data, offset, t.bytes); }

static __device__ void store(const Tensor &t, i64 offset, u64 bits) { store_bits(t.data, offset, t.bytes, bits); }

static __device__ u64 poisoned(const Conv &p) {
    return (0x0101010101010101ULL * p.poison) >> (64 - 8 * p.result.bytes);
}

static __device__ i64 offset_of(const Tensor &t, i64 a, i64 b, i64 d, i64 h, i64 w) {
    return a * t.stride[0] + b * t.stride[1] + d * t.stride[2] + h * t.stride[3] + w * t.stride[4];
}

// Inputs are -1, 0 or 1, and one byte tells which: the highest of a float, the lowest of an integer.
static __device__ const signed char *sign_byte(const Tensor &t, i64 a, i64 b, i64 d, i64 h, i64 w) {
    return (const signed char *)t.data + offset_of(t, a, b, d, h, w) * t.bytes + (t.type >= I8 ? 0 : t.bytes - 1);
}

static __device__ int sign(int byte) { return byte < -1 ? -1 : byte > 1 ? 1 : byte; }

struct Item {
    i64 at[5], group;  // `at` is its first element
    int live;
};

static __device__ Item locate(const Conv &p, i64 tile, i64 index) {
    const Tensor &r = p.result;
    bool wgrad = p.pass == WGRAD;
    Item item;
    i64 channel = wgrad ? take(index, r.size[1]) : 0;
    for (int axis = 4; axis >= 2; axis--) item.at[axis] = take(index, r.size[axis]);
    i64 per_group = (wgrad ? r.size[0] : r.size[1]) / p.groups;
    i64 within = take(index, (per_group + tile - 1) / tile) * tile;
    item.group = take(index, p.groups);
    item.at[0] = wgrad ? item.group * per_group + within : index;
    item.at[1] = wgrad ? channel : item.group * per_group + within;
    item.live = (int)(per_group - within < tile ? per_group - within : tile);
    return item;
}

static __device__ i64 reach(const Conv &p, int axis, i64 tap) {
    return (p.flip ? p.w.size[2 + axis] - 1 - tap : tap) * p.dilation[axis] - p.pad[axis];
}

// The position in x that meets this tap at this position of y, or -1.
static __device__ i64 x_position(const Conv &p, int axis, i64 y, i64 tap) {
    i64 x = y * p.stride[axis] + reach(p, axis, tap);
    return x >= 0 && x < p.x.size[2 + axis] ? x : -1;
}

static __device__ i64 y_position(const Conv &p, int axis, i64 x, i64 tap) {
    i64 y = x - reach(p, axis, tap);
    if (y < 0 || (p.stride[axis] > 1 && take(y, p.stride[axis]) != 0)) return -1;
    return y < p.y.size[2 + axis] ? y : -1;
}

static __device__ void accumulate(int *sums, int live, int common, const signed char *each, i64 step) {
#pragma unroll
    for (int j = 0; j < TILE; j++)
        if (j < live) sums[j] += common * sign(each[j * step]);
}

// fwd sums over x and dgrad over y, both through the filter's taps.
static __device__ void sum_over_taps(const Conv &p, const Item &item, int *sums) {
    bool fwd = p.pass == FWD;
    const Tensor &source = fwd ? p.x : p.y, &w = p.w;
    i64 channels = source.size[1] / p.groups, first = item.group * channels;
    i64 k = fwd ? item.at[1] : first, c = fwd ? 0 : item.at[1] - item.group * w.size[1];
    i64 summed_step = w.stride[fwd ? 1 : 0] * w.bytes, tile_step = w.stride[fwd ? 0 : 1] * w.bytes;
    i64 source_step = source.stride[1] * source.bytes;
    for (i64 td = 0; td < w.size[2]; td++) {
        i64 d = fwd ? x_position(p, 0, item.at[2], td) : y_position(p, 0, item.at[2], td);
        for (i64 th = 0; d >= 0 && th < w.size[3]; th++) {
            i64 h = fwd ? x_position(p, 1, item.at[3], th) : y_position(p, 1, item.at[3], th);
            for (i64 tw = 0; h >= 0 && tw < w.size[4]; tw++) {
                i64 column = fwd ? x_position(p, 2, item.at[4], tw) : y_position(p, 2, item.at[4], tw);
                if (column < 0) continue;
                const signed char *common = sign_byte(source, item.at[0], first, d, h, column);
                const signed char *weights = sign_byte(w, k, c, td, th, tw);
                for (i64 i = 0; i < channels; i++, common += source_step, weights += summed_step)
                    accumulate(sums, item.live, sign(*common), weights, tile_step);
            }
        }
    }
}

// A filter has few elements and long sums, so rows of y are shared out to slices and a row's columns to lanes.
static __device__ void sum_over_rows(const Conv &p, const Chunk &chunk, const Item &item, i64 slice, i64 lane,
                                     int *sums) {
    const Tensor &x = p.x, &y = p.y;
    i64 channel = item.group * p.w.size[1] + item.at[1], tile_step = y.stride[1] * y.bytes;
    i64 x_step = x.stride[4] * x.bytes, y_step = y.stride[4] * y.bytes, shift = reach(p, 2, item.at[4]);
    for (i64 row = slice; row < y.size[0] * y.size[2] * y.size[3]; row += chunk.slices) {
        i64 n = row, yh = take(n, y.size[3]), yd = take(n, y.size[2]);
        i64 d = x_position(p, 0, yd, item.at[2]), h = x_position(p, 1, yh, item.at[3]);
        if (d < 0 || h < 0) continue;
        const signed char *x_row = sign_byte(x, n, channel, d, h, 0), *y_row = sign_byte(y, n, item.at[0], yd, yh, 0);
        for (i64 yw = lane; yw < y.size[4]; yw += chunk.lanes) {
            i64 column = yw * p.stride[2] + shift;
            if (column >= 0 && column < x.size[4])
                accumulate(sums, item.live, sign(x_row[column * x_step]), y_row + yw * y_step, tile_step);
        }
    }
}

// Adds into chunk.sums, which must be cleared first.
extern "C" __global__ void reference(Conv p, Chunk chunk) {
    EACH(thread, chunk.count * chunk.lanes * chunk.slices) {
        i64 slice = thread, lane = take(slice, chunk.lanes), index = take(slice, chunk.count);
        Item item = locate(p, chunk.tile, chunk.first + index);
        int sums[TILE] = {0};
        if (p.pass == WGRAD) sum_over_rows(p, chunk, item, slice, lane, sums);
        else sum_over_taps(p, item, sums);
#pragma unroll
        for (int j = 0; j < TILE; j++)
            if (sums[j]) atomicAdd(chunk.sums + j * chunk.count + index, sums[j]);
    }
}

static __device__ double clamp(const Conv &p, double v) {
    return v < p.lowest ? p.lowest : v > p.highest ? p.highest : v;
}

static __device__ double magnitude(double v) { return v < 0 ? -v : v; }

// A term that is lost or misplaced moves a result by a whole number of alphas, and rounding does not.
static __device__ bool between_steps(double error, double step, double tolerance) {
    return error < 1e9 * step && magnitude(error - (i64)(error / step + 0.5) * step) > tolerance;
}

// With chunk.survey it looks at the reference alone. With chunk.only it reports that one element of a tile, plus 1.
extern "C" __global__ void compare(Conv p, Chunk chunk) {
    const Tensor &r = p.result;
    u64 nonzero = 0, wrong = 0, fractional = 0, unwritten = 0, nan = 0, got_nonzero = 0, checksum = 0, first = 0;
    u64 low[5] = {0}, high[5] = {0};
    double peak = 0, max_error = 0;
    EACH(index, chunk.count) {
        Item item = locate(p, chunk.tile, chunk.first + index);
        for (int j = 0; j < item.live; j++) {
            i64 at[5] = {item.at[0] + (p.pass == WGRAD ? j : 0), item.at[1] + (p.pass == WGRAD ? 0 : j),
                         item.at[2], item.at[3], item.at[4]};
            i64 offset = offset_of(r, at[0], at[1], at[2], at[3], at[4]);
            double product = p.alpha * chunk.sums[j * chunk.count + index], expected = product;
            if (p.beta != 0) expected += p.beta * pattern(r, offset);
            if (p.bias.span) expected += pattern(p.bias, at[1]);
            expected = clamp(p, p.relu && expected < 0 ? 0 : expected);
            // Only what the sums contribute counts as evidence: a bias alone proves nothing about them.
            nonzero += magnitude(product) >= p.smallest && magnitude(expected) >= p.smallest;
            if (magnitude(expected) > peak) peak = magnitude(expected);
            if (chunk.survey) continue;

            u64 bits = load(r, offset);
            double got = decode(r.type, bits), error = magnitude(clamp(p, got) - expected);
            bool finite = got - got == 0 || magnitude(expected) >= p.highest;
            checksum += mix(mix(offset + 1) ^ (got == 0 ? 0 : bits));
            got_nonzero += !(magnitude(got) < p.smallest);
            if (chunk.only == j + 1) chunk.tally->got = got, chunk.tally->expected = expected;
            bool right = finite && error <= chunk.tolerance;
            if (!right && bits == poisoned(p)) unwritten++;
            else if (!finite || got != got) nan++;
            else {
                wrong += !right;
                fractional += !right && between_steps(error, magnitude(p.alpha), chunk.tolerance);
                if (error > max_error) max_error = error;
            }
            if (right) continue;
            u64 place = ~(u64)((chunk.first + index) * TILE + j);
            if (place > first) first = place;
#pragma unroll
            for (int axis = 0; axis < 5; axis++) {
                if (~(u64)at[axis] > low[axis]) low[axis] = ~(u64)at[axis];
                if ((u64)at[axis] > high[axis]) high[axis] = at[axis];
            }
        }
    }
    Tally *tally = chunk.tally;
    add_to(&tally->nonzero, nonzero);
    add_to(&tally->wrong, wrong);
    add_to(&tally->fractional, fractional);
    add_to(&tally->unwritten, unwritten);
    add_to(&tally->nan, nan);
    add_to(&tally->got_nonzero, got_nonzero);
    add_to(&tally->checksum, checksum);
    raise_to(&tally->peak, peak);
    raise_to(&tally->max_error, max_error);
    if (!first) return;
    atomicMax(&tally->first, first);
#pragma unroll
    for (int axis = 0; axis < 5; axis++) {
        atomicMax(&tally->low[axis], low[axis]);
        atomicMax(&tally->high[axis], high[axis]);
    }
}

extern "C" __global__ void fill(Tensor t) {
    EACH(offset, t.span) store(t, offset, encode(t, pattern(t, offset)));
}

// Writes each element of the result and leaves its gaps alone: the pattern for beta, or with chunk.survey, poison.
extern "C" __global__ void prime(Conv p, Chunk chunk) {
    const Tensor &r = p.result;
    EACH(index, chunk.count) {
        i64 rest = index, offset = 0;
        for (int axis = 4; axis >= 0; axis--) offset += take(rest, r.size[axis]) * r.stride[axis];
        store(r, offset, chunk.survey ? poisoned(p) : encode(r, pattern(r, offset)));
    }
}

// Counts the bytes of an input that no longer hold its pattern.
extern "C" __global__ void scan_input(Tensor t, Scan scan) {
    u64 count = 0;
    i64 first = 0;
    EACH(offset, t.span) {
        u64 changed = load(t, offset) ^ encode(t, pattern(t, offset));
        for (int i = 0; changed; i++, changed >>= 8)
            if ((changed & 255) && !count++) first = scan.first + offset * t.bytes + i;
    }
    report(scan, count, first);
}
