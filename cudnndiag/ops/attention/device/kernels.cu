// Fills an attention's inputs, computes its reference and compares, all without cuDNN. launches.py mirrors the structs.
//
// Inputs are signs, so a row is kept as bits and a dot product is a count of bits. Each score is computed where it is
// needed, and no reference is stored: a thread sums SLAB columns of one row, and compares them at once.
// Every kernel is a grid-stride loop that uses nothing of CUDA but atomics, so the tests also run them on a CPU.

#include "common.cuh"

enum { Q, K, V, DO, BIAS };                  // inputs
enum { O, DQ, DK, DV };                      // results
enum { NO_MASK, CAUSAL, BOTTOM_RIGHT };
enum { SLAB = 32 };

#define KEY_LEAD 8.0f
// A sum of many rounded terms may be off by this many times the root of the sum of their largest errors squared.
#define DEVIATIONS 6.0f

struct Tensor {
    char *data;
    i64 size[4], stride[4], span, type, bytes;
    u64 seed;
    u64 *bits;    // by word and then by row; a set bit is a negative element
    float *lead;  // the first column of q and k, whose bit is always clear
};

struct Attention {
    Tensor q, k, v, dout, bias, o, stats;
    const int *query_lengths, *kv_lengths;
    const float *kept;  // dropout's mask
    float *log_sums, *row_sums;
    i64 mask, window;
    double scale, gain, query_lead, growth, rounding, underflow;
};

struct Tally {
    u64 elements, nonzero, wrong, unwritten, nan, got_nonzero, checksum, peak, max_error, most_allowed, most_used;
    u64 first, low[4], high[4];  // `first` and `low` are stored inverted, so that a cleared tally means "none"
    i64 position[4];
    double got, expected;
};

// With `write`, the reference is stored and not compared. With `only`, that one element is reported, plus 1.
struct Sweep {
    Tensor result;
    Tally *tally;
    i64 which, first, count, write, only;
};

static __device__ i64 rows_of(const Tensor &t) { return t.size[0] * t.size[1] * t.size[2]; }

static __device__ i64 row_offset(const Tensor &t, i64 row) {
    i64 position = take(row, t.size[2]), head = take(row, t.size[1]);
    return row * t.stride[0] + head * t.stride[1] + position * t.stride[2];
}

static __device__ float load(const Tensor &t, i64 offset) { return (float)decode(t.type, load_bits(t.data, offset, t.bytes)); }

// Rounds to the nearest. Nothing that is stored here is large enough to overflow.
static __device__ u64 encode(const Tensor &t, float value) {
    unsigned bits = __float_as_uint(value);
    if (t.type == F32) return bits;
    if (t.type == BF16) return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    unsigned sign = (bits >> 16) & 0x8000, size = bits & 0x7FFFFFFF;
    if (size < 113u << 23) return sign | (unsigned)(fabsf(value) * 16777216.0f + 0.5f);
    return sign | (size - (112u << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
}

// A function of the address alone, so that rows which share their memory agree.
static __device__ float input(const Attention &a, const Tensor &t, i64 role, i64 offset, i64 column) {
    u64 random = mix(mix(t.seed) + (u64)offset);
    float sign = random & 1 ? -1.0f : 1.0f;
    if (role == BIAS) return sign * (random & 2 ? 0.5f : 1.0f) * (random & 4 ? 1.0f : 1.5f);
    if (role == Q) return column ? sign * (float)a.gain : offset == 0 || (random & 6) == 0 ? (float)a.query_lead : 0.0f;
    return role == K && !column ? KEY_LEAD * (random & 2 ? 1.0f : 1.0f + 1.0f / 128) : sign;
}

static __device__ const Tensor &input_of(const Attention &a, i64 role) {
    return role == Q ? a.q : role == K ? a.k : role == V ? a.v : role == DO ? a.dout : a.bias;
}

// Writes the input `sweep.which`, or with scan.strays counts the bytes of it that have changed.
extern "C" __global__ void fill(Attention a, Sweep sweep, Scan scan) {
    const Tensor &t = input_of(a, sweep.which);
    u64 changed = 0;
    i64 first = 0;
    EACH(index, sweep.count) {
        i64 row = index, column = take(row, t.size[3]);
        // The bias is filled gaps and all, since cuDNN loads whole vectors of it.
        i64 offset = sweep.which == BIAS ? index : row_offset(t, row) + column * t.stride[3];
        u64 bits = encode(t, input(a, t, sweep.which, offset, column));
        if (!scan.strays) store_bits(t.data, offset, t.bytes, bits);
        else if (load_bits(t.data, offset, t.bytes) != bits) {
            if (!changed) first = scan.first + offset * t.bytes;
            changed += t.bytes;
        }
    }
    report(scan, changed, first);
}

extern "C" __global__ void pack(Attention a, Sweep sweep) {
    const Tensor &t = input_of(a, sweep.which);
    EACH(index, sweep.count) {
        i64 word = index, row = take(word, rows_of(t)), start = row_offset(t, row);
        u64 bits = 0;
        for (i64 column = word * 64; column < t.size[3] && column < word * 64 + 64; column++) {
            float value = input(a, t, sweep.which, start + column * t.stride[3], column);
            if (t.lead && !column) t.lead[row] = value;
            else bits |= (u64)(value < 0) << (column & 63);
        }
        t.bits[index] = bits;
    }
}

// One head of one batch item: where its rows start, and which keys each of its queries sees.
struct Head {
    i64 first_query, first_key, bias;
    int queries, keys, ahead, behind;  // query i sees key j if -ahead <= i - j <= behind
};

static __device__ Head head_of(const Attention &a, i64 item, i64 head) {
    const int FAR = 1 << 30;
    Head h;
    h.first_query = (item * a.q.size[1] + head) * a.q.size[2];
    h.first_key = (item * a.k.size[1] + head / (a.q.size[1] / a.k.size[1])) * a.k.size[2];
    h.bias = item * a.bias.stride[0] + head * a.bias.stride[1];
    h.queries = a.query_lengths ? a.query_lengths[item] : (int)a.q.size[2];
    h.keys = a.kv_lengths ? a.kv_lengths[item] : (int)a.k.size[2];
    int shift = a.mask == BOTTOM_RIGHT ? h.keys - h.queries : 0;
    h.ahead = a.mask == NO_MASK ? FAR : shift;
    h.behind = a.window && a.window < FAR ? (int)a.window - 1 - shift : FAR;
    return h;
}

struct Range {
    int start, end;
};

static __device__ Range within(int start, int end, int most) { return {start < 0 ? 0 : start, end < most ? end : most}; }

static __device__ Range keys_of(const Head &h, int i) { return within(i - h.behind, i + h.ahead + 1, i < h.queries ? h.keys : 0); }

static __device__ Range queries_of(const Head &h, int j) { return within(j - h.ahead, j + h.behind + 1, j < h.keys ? h.queries : 0); }

static __device__ float dot(const Tensor &x, i64 x_row, const Tensor &y, i64 y_row) {
    const u64 *first = x.bits + x_row, *second = y.bits + y_row;
    i64 x_rows = rows_of(x), y_rows = rows_of(y);
    int differing = 0, size = (int)x.size[3];
    for (int column = 0; column < size; column += 64, first += x_rows, second += y_rows) differing += __popcll(*first ^ *second);
    return (float)(size - (x.lead != 0) - 2 * differing);
}

// Without what the query has in common with every key, so that a very negative score keeps its digits.
static __device__ float score(const Attention &a, const Head &h, int i, int j) {
    i64 query = h.first_query + i, key = h.first_key + j;
    float product = (float)a.gain * dot(a.q, query, a.k, key) + a.q.lead[query] * (a.k.lead[key] - KEY_LEAD);
    float bias = a.bias.data ? input(a, a.bias, BIAS, h.bias + i * a.bias.stride[2] + j * a.bias.stride[3], 0) : 0.0f;
    return (float)a.scale * product + bias;
}

extern "C" __global__ void sum_weights(Attention a) {
    EACH(row, rows_of(a.q)) {
        i64 item = row, i = take(item, a.q.size[2]), head = take(item, a.q.size[1]);
        Head h = head_of(a, item, head);
        Range keys = keys_of(h, (int)i);
        float highest = -1e30f, total = 0, lost = 0;
        for (int j = keys.start; j < keys.end; j++) {
            float s = score(a, h, (int)i, j);
            if (s > highest) total *= expf(highest - s), lost *= expf(highest - s), highest = s;
            float term = expf(s - highest) - lost, sum = total + term;
            lost = sum - total - term, total = sum;
        }
        a.log_sums[row] = keys.start < keys.end ? highest + logf(total) : 0.0f;
    }
}

// The backward pass takes each row's sum of o times do, from the rounded o that it is given.
extern "C" __global__ void sum_rows(Attention a) {
    EACH(row, rows_of(a.o)) {
        i64 of_o = row_offset(a.o, row), of_do = row_offset(a.dout, row);
        float sum = 0;
        for (i64 column = 0; column < a.o.size[3]; column++)
            sum += load(a.o, of_o + column * a.o.stride[3]) * load(a.dout, of_do + column * a.dout.stride[3]);
        a.row_sums[row] = sum;
    }
}

struct Sums {
    float columns[SLAB];
    float variance;               // the sum of each term's largest error, squared
    float lead, lead_error;       // of the first column of dq and dk, whose errors need not cancel
};

// Adds what query i and key j give to the result WHICH.
template <int WHICH> static __device__ void add_term(const Attention &a, const Head &h, int i, int j, int slab, Sums &sums) {
    i64 query = h.first_query + i, key = h.first_key + j;
    float weight = expf(score(a, h, i, j) - a.log_sums[query]);
    float kept = a.kept ? a.kept[query * a.k.size[2] + j] * (float)a.growth : 1.0f;
    float factor = weight * kept, error = (float)a.underflow;
    if (WHICH == DQ || WHICH == DK) {
        float gradient = dot(a.dout, query, a.v, key) * kept, row_sum = a.row_sums[query], scale = (float)a.scale;
        factor = weight * (gradient - row_sum) * scale;
        // The difference can cancel, and then what is left is the error of its two sides.
        error = error * (1 + fabsf(scale)) + weight * (fabsf(gradient) + fabsf(row_sum) + 1) * fabsf(scale) / 65536;
    }
    error += (float)a.rounding * fabsf(factor);
    sums.variance += error * error;
    const Tensor &source = WHICH == O ? a.v : WHICH == DQ ? a.k : WHICH == DK ? a.q : a.dout;
    i64 row = WHICH == O || WHICH == DQ ? key : query;
    if (WHICH == DQ || WHICH == DK) sums.lead += factor * source.lead[row], sums.lead_error += error * fabsf(source.lead[row]);
    unsigned signs = (unsigned)(source.bits[slab / 2 * rows_of(source) + row] >> (slab % 2 * SLAB));
#pragma unroll
    for (int column = 0; column < SLAB; column++) sums.columns[column] += signs & (1u << column) ? -factor : factor;
}

// False for padding and for a query that sees no key, whose results are not defined.
template <int WHICH> static __device__ bool sum_row(const Attention &a, i64 item, i64 head, int at, int slab, Sums &sums) {
    if (WHICH == O || WHICH == DQ) {
        Head h = head_of(a, item, head);
        Range keys = keys_of(h, at);
        for (int j = keys.start; j < keys.end; j++) add_term<WHICH>(a, h, at, j, slab, sums);
        return keys.start < keys.end;
    }
    i64 group = a.q.size[1] / a.k.size[1];
    for (i64 member = 0; member < group; member++) {
        Head h = head_of(a, item, head * group + member);
        Range queries = queries_of(h, at);
        for (int i = queries.start; i < queries.end; i++) add_term<WHICH>(a, h, i, at, slab, sums);
    }
    return at < head_of(a, item, 0).keys;
}

struct Counts {
    u64 elements, nonzero, wrong, unwritten, nan, got_nonzero, checksum;
    float peak, max_error, most_allowed, most_used;
};

static __device__ void note_bad(Tally *tally, const i64 *at, u64 place) {
    // A result can be wrong nearly everywhere, so the atomics are spared where they would change nothing.
    if (~place > tally->first) atomicMax(&tally->first, ~place);
    for (int axis = 0; axis < 4; axis++) {
        if (~(u64)at[axis] > tally->low[axis]) atomicMax(&tally->low[axis], ~(u64)at[axis]);
        if ((u64)at[axis] > tally->high[axis]) atomicMax(&tally->high[axis], (u64)at[axis]);
    }
}

static __device__ void judge(const Sweep &sweep, const i64 *at, u64 place, float expected, float allowed, Counts &counts) {
    const Tensor &r = sweep.result;
    i64 offset = at[0] * r.stride[0] + at[1] * r.stride[1] + at[2] * r.stride[2] + at[3] * r.stride[3];
    if (sweep.write) return store_bits(r.data, offset, r.bytes, encode(r, expected));
    u64 bits = load_bits(r.data, offset, r.bytes);
    float got = (float)decode(r.type, bits), error = fabsf(got - expected);
    counts.elements++;
    counts.nonzero += fabsf(expected) > allowed;
    counts.got_nonzero += got != 0;
    counts.checksum += mix(mix(offset + 1) ^ (got == 0 ? 0 : bits));
    counts.peak = fmaxf(counts.peak, fabsf(expected));
    counts.most_allowed = fmaxf(counts.most_allowed, allowed);
    if (bits == ~0ULL >> (64 - 8 * r.bytes)) counts.unwritten++;
    else if (got - got != 0) counts.nan++;
    else {
        counts.max_error = fmaxf(counts.max_error, error);
        counts.most_used = fmaxf(counts.most_used, error / allowed);
        if (error <= allowed) return;
        counts.wrong++;
    }
    note_bad(sweep.tally, at, place);
    if (sweep.only != (i64)(place % SLAB) + 1) return;
    sweep.tally->got = got, sweep.tally->expected = expected;
    for (int axis = 0; axis < 4; axis++) sweep.tally->position[axis] = at[axis];
}

static __device__ void hand_in(Tally *tally, const Counts &counts) {
    add_to(&tally->elements, counts.elements);
    add_to(&tally->nonzero, counts.nonzero);
    add_to(&tally->wrong, counts.wrong);
    add_to(&tally->unwritten, counts.unwritten);
    add_to(&tally->nan, counts.nan);
    add_to(&tally->got_nonzero, counts.got_nonzero);
    add_to(&tally->checksum, counts.checksum);
    raise_to(&tally->peak, counts.peak);
    raise_to(&tally->max_error, counts.max_error);
    raise_to(&tally->most_allowed, counts.most_allowed);
    raise_to(&tally->most_used, counts.most_used);
}

template <int WHICH> static __device__ void compare(const Attention &a, const Sweep &sweep) {
    const Tensor &r = sweep.result;
    Counts counts = {};
    EACH(step, sweep.count) {
        i64 index = sweep.first + step, at[4];
        at[0] = index, at[2] = take(at[0], r.size[2]);
        int slab = (int)take(at[0], (r.size[3] + SLAB - 1) / SLAB);
        at[1] = take(at[0], r.size[1]);
        Sums sums = {};
        if (!sum_row<WHICH>(a, at[0], at[1], (int)at[2], slab, sums) && !sweep.write) continue;
        float gain = WHICH == DK ? (float)a.gain : 1.0f, columns[SLAB];
#pragma unroll
        for (int column = 0; column < SLAB; column++) columns[column] = sums.columns[column];
#pragma unroll 1
        for (int column = 0; column < SLAB && slab * SLAB + column < r.size[3]; column++) {
            at[3] = slab * SLAB + column;
            bool leads = (WHICH == DQ || WHICH == DK) && !at[3];
            float expected = leads ? sums.lead : gain * columns[column];
            float allowed = leads ? 3 * sums.lead_error : DEVIATIONS * gain * sqrtf(sums.variance);
            allowed += 3 * (float)a.rounding * fabsf(expected) + 2 * (float)a.underflow;
            judge(sweep, at, (u64)index * SLAB + column, expected, allowed, counts);
        }
    }
    hand_in(sweep.tally, counts);
}

extern "C" __global__ void compare_o(Attention a, Sweep sweep) { compare<O>(a, sweep); }
extern "C" __global__ void compare_dq(Attention a, Sweep sweep) { compare<DQ>(a, sweep); }
extern "C" __global__ void compare_dk(Attention a, Sweep sweep) { compare<DK>(a, sweep); }
extern "C" __global__ void compare_dv(Attention a, Sweep sweep) { compare<DV>(a, sweep); }

extern "C" __global__ void compare_stats(Attention a, Sweep sweep) {
    Counts counts = {};
    EACH(step, sweep.count) {
        i64 row = sweep.first + step, at[4] = {row, 0, 0, 0};
        at[2] = take(at[0], a.q.size[2]), at[1] = take(at[0], a.q.size[1]);
        Range keys = keys_of(head_of(a, at[0], at[1]), (int)at[2]);
        bool defined = keys.start < keys.end;
        float expected = defined ? (float)(a.log_sums[row] + a.scale * a.q.lead[row] * KEY_LEAD) : 0.0f;
        if (defined || sweep.write) judge(sweep, at, (u64)row * SLAB, expected, 3 * (float)a.rounding, counts);
    }
    hand_in(sweep.tally, counts);
}

// Counts the elements of dropout's mask that a query sees: all of them, those that are 1, and those that are not 0 or 1.
extern "C" __global__ void survey_kept(Attention a, Sweep sweep) {
    Counts counts = {};
    EACH(row, rows_of(a.q)) {
        i64 item = row, i = take(item, a.q.size[2]), head = take(item, a.q.size[1]);
        Range keys = keys_of(head_of(a, item, head), (int)i);
        for (int j = keys.start; j < keys.end; j++) {
            float kept = a.kept[row * a.k.size[2] + j];
            counts.elements++, counts.nonzero += kept == 1, counts.wrong += kept != 0 && kept != 1;
        }
    }
    hand_in(sweep.tally, counts);
}
