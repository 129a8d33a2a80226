// An attention's inputs and reference, without cuDNN. bench.py mirrors the structs.
//
// Inputs are signs, so a row is kept as bits and a dot product is a count of bits. Each score is computed where it is
// needed, and no reference is stored: a thread sums SLAB columns of one row, and compares them at once.

#include "common.cuh"

enum { Q, K, V, DO, BIAS };                  // inputs
enum { O, DQ, DK, DV };                      // results
enum { NO_MASK, CAUSAL, BOTTOM_RIGHT };
enum { SLAB = ITEM };

#define KEY_LEAD 8.0f
// A sum of many rounded terms may be off by this many times the root of the sum of their largest errors squared.
#define DEVIATIONS 6.0f

struct Input : Tensor {
    i64 role;
    u64 *bits;    // by word and then by row; a set bit is a negative element
    float *lead;  // the first column of q and k, whose bit is always clear
};

struct Attention {
    Input q, k, v, dout, bias;
    Tensor o;
    const int *query_lengths, *kv_lengths;
    const float *kept;  // dropout's mask
    float *log_sums, *row_sums;
    i64 mask, window;
    double scale, gain, query_lead, growth, rounding, underflow;
};

static __device__ i64 rows_of(const Tensor &t) { return t.size[0] * t.size[1] * t.size[2]; }

static __device__ i64 row_offset(const Tensor &t, i64 row) {
    i64 position = take(row, t.size[2]), head = take(row, t.size[1]);
    return row * t.stride[0] + head * t.stride[1] + position * t.stride[2];
}

static __device__ float bias_at(const Attention &a, i64 offset) {
    u64 random = random_at(a.bias, offset);
    return (random & 1 ? -1.0f : 1.0f) * (random & 2 ? 0.5f : 1.0f) * (random & 4 ? 1.0f : 1.5f);
}

static __device__ float input(const Attention &a, const Input &t, i64 offset, i64 column) {
    if (t.role == BIAS) return bias_at(a, offset);
    u64 random = random_at(t, offset);
    float sign = random & 1 ? -1.0f : 1.0f;
    if (t.role == Q && column) return sign * (float)a.gain;
    if (t.role == Q) return offset == 0 || (random & 6) == 0 ? (float)a.query_lead : 0.0f;
    if (t.role == K && !column) return KEY_LEAD * (random & 2 ? 1.0f : 1.0f + 1.0f / 128);
    return sign;
}

extern "C" __global__ void fill(Attention a, Input t, Scan scan) {
    Changes changes = {};
    // The bias is filled gaps and all, since cuDNN loads whole vectors of it.
    EACH(index, t.role == BIAS ? t.span : elements_of(t)) {
        i64 row = index, column = take(row, t.size[3]);
        i64 offset = t.role == BIAS ? index : row_offset(t, row) + column * t.stride[3];
        put_input(t, offset, input(a, t, offset, column), scan, changes);
    }
    hand_in(scan, changes);
}

extern "C" __global__ void pack(Attention a, Input t) {
    EACH(index, rows_of(t) * ((t.size[3] + 63) / 64)) {
        i64 word = index, row = take(word, rows_of(t)), start = row_offset(t, row);
        u64 bits = 0;
        for (i64 column = word * 64; column < t.size[3] && column < word * 64 + 64; column++) {
            float value = input(a, t, start + column * t.stride[3], column);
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

static __device__ float dot(const Input &x, i64 x_row, const Input &y, i64 y_row) {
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
    float bias = a.bias.data ? bias_at(a, h.bias + i * a.bias.stride[2] + j * a.bias.stride[3]) : 0.0f;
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
            sum += (float)load(a.o, of_o + column * a.o.stride[3]) * (float)load(a.dout, of_do + column * a.dout.stride[3]);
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
    const Input &source = WHICH == O ? a.v : WHICH == DQ ? a.k : WHICH == DK ? a.q : a.dout;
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

static __device__ Expected give_or_take(float value, float bound) { return {value, bound, fabsf(value) > bound}; }

template <int WHICH> static __device__ void compare(const Attention &a, const Comparison &c) {
    const Tensor &r = c.result;
    Counts counts = {};
    EACH(step, c.count) {
        i64 index = c.first + step, at[AXES] = {};
        at[0] = index, at[2] = take(at[0], r.size[2]);
        int slab = (int)take(at[0], (r.size[3] + SLAB - 1) / SLAB);
        at[1] = take(at[0], r.size[1]);
        Sums sums = {};
        if (!sum_row<WHICH>(a, at[0], at[1], (int)at[2], slab, sums) && c.action != STORE) continue;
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
            judge(c, at, index * SLAB + column, give_or_take(expected, allowed), counts);
        }
    }
    hand_in(c.tally, counts);
}

extern "C" __global__ void compare_o(Attention a, Comparison c) { compare<O>(a, c); }
extern "C" __global__ void compare_dq(Attention a, Comparison c) { compare<DQ>(a, c); }
extern "C" __global__ void compare_dk(Attention a, Comparison c) { compare<DK>(a, c); }
extern "C" __global__ void compare_dv(Attention a, Comparison c) { compare<DV>(a, c); }

extern "C" __global__ void compare_stats(Attention a, Comparison c) {
    Counts counts = {};
    EACH(step, c.count) {
        i64 row = c.first + step, at[AXES] = {row};
        at[2] = take(at[0], a.q.size[2]), at[1] = take(at[0], a.q.size[1]);
        Range keys = keys_of(head_of(a, at[0], at[1]), (int)at[2]);
        bool defined = keys.start < keys.end;
        float expected = defined ? (float)(a.log_sums[row] + a.scale * a.q.lead[row] * KEY_LEAD) : 0.0f;
        if (defined || c.action == STORE) judge(c, at, row * SLAB, give_or_take(expected, 3 * (float)a.rounding), counts);
    }
    hand_in(c.tally, counts);
}

// Counts the elements of dropout's mask that a query sees: all of them, those that are 1, and those that are not 0 or 1.
extern "C" __global__ void compare_kept(Attention a, Comparison c) {
    Counts counts = {};
    EACH(row, c.count) {
        i64 item = row, i = take(item, a.q.size[2]), head = take(item, a.q.size[1]);
        Range keys = keys_of(head_of(a, item, head), (int)i);
        for (int j = keys.start; j < keys.end; j++) {
            float kept = a.kept[row * a.k.size[2] + j];
            counts.elements++, counts.nonzero += kept == 1, counts.wrong += kept != 0 && kept != 1;
        }
    }
    hand_in(c.tally, counts);
}
