// A convolution's inputs and reference, without cuDNN. bench.py mirrors the structs.
//
// Every tensor has five axes here: 1-D and 2-D convolutions get leading spatial axes of size 1.

#include "common.cuh"

enum { FWD, DGRAD, WGRAD };
enum { TILE = 8 };  // the most channels that one thread sums, so that it loads their common operand once

struct Pattern : Tensor {
    u64 density;  // the share of its elements that are not 0, out of 2^32
};

struct Conv {
    Pattern x, w, y;
    Pattern result, bias;  // `result` repeats x, w or y, with the pattern that beta scales
    i64 pass, groups, tile, pad[3], stride[3], dilation[3], flip, relu;
    double alpha, beta, tolerance;
};

// The sums of some items. An item is up to `tile` elements of the result that differ only in their channel.
struct Chunk {
    int *sums;
    i64 first, count, lanes, slices;
};

static __device__ int pattern(const Pattern &t, i64 offset) {
    u64 random = random_at(t, offset);
    if ((random >> 32) >= t.density) return 0;
    return (random & 1) || !t.is_signed ? 1 : -1;
}

extern "C" __global__ void fill(Pattern t, Scan scan) {
    Changes changes = {};
    EACH(offset, t.span) put_input(t, offset, pattern(t, offset), scan, changes);
    hand_in(scan, changes);
}

// Writes what beta scales into the result, and leaves its gaps alone.
extern "C" __global__ void prime(Pattern result) {
    EACH(index, elements_of(result)) {
        i64 offset = offset_of_element(result, index);
        store(result, offset, pattern(result, offset));
    }
}

// Inputs are -1, 0 or 1, and one byte tells which: the highest of a float, the lowest of an integer.
static __device__ const signed char *sign_byte(const Tensor &t, i64 a, i64 b, i64 d, i64 h, i64 w) {
    const i64 at[AXES] = {a, b, d, h, w};
    return (const signed char *)t.data + offset_at(t, at) * t.bytes + (t.exponent_bits ? t.bytes - 1 : 0);
}

static __device__ int sign(int byte) { return byte < -1 ? -1 : byte > 1 ? 1 : byte; }

struct Item {
    i64 at[5], group;  // `at` is its first element
    int live;
};

static __device__ Item locate(const Conv &p, i64 index) {
    const Tensor &r = p.result;
    i64 tile = p.tile;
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
extern "C" __global__ void sum_products(Conv p, Chunk chunk) {
    EACH(thread, chunk.count * chunk.lanes * chunk.slices) {
        i64 slice = thread, lane = take(slice, chunk.lanes), index = take(slice, chunk.count);
        Item item = locate(p, chunk.first + index);
        int sums[TILE] = {0};
        if (p.pass == WGRAD) sum_over_rows(p, chunk, item, slice, lane, sums);
        else sum_over_taps(p, item, sums);
#pragma unroll
        for (int j = 0; j < TILE; j++)
            if (sums[j]) atomicAdd(chunk.sums + j * chunk.count + index, sums[j]);
    }
}

extern "C" __global__ void compare(Conv p, Chunk chunk, Comparison c) {
    Counts counts = {};
    EACH(index, chunk.count) {
        Item item = locate(p, chunk.first + index);
        for (int j = 0; j < item.live; j++) {
            i64 at[AXES] = {item.at[0] + (p.pass == WGRAD ? j : 0), item.at[1] + (p.pass == WGRAD ? 0 : j),
                            item.at[2], item.at[3], item.at[4]};
            double product = p.alpha * chunk.sums[j * chunk.count + index], value = product;
            if (p.beta != 0) value += p.beta * pattern(p.result, offset_at(p.result, at));
            if (p.bias.span) value += pattern(p.bias, at[1]);
            value = clamp(p.result, p.relu && value < 0 ? 0 : value);
            // Only what the sums contribute counts as evidence: a bias alone proves nothing about them.
            bool telling = fabs(product) >= c.negligible && fabs(value) >= c.negligible;
            judge(c, at, (chunk.first + index) * ITEM + j, {value, p.tolerance, telling}, counts);
        }
    }
    hand_in(c.tally, counts);
}
