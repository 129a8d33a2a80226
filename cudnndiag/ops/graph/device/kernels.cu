// The reference for any graph, without cuDNN: one kernel for each kind of step in reference/steps.py. Each value comes
// with a bound on how far a right kernel may be from it. evaluator.py mirrors the structs and the enums.

#include "common.cuh"

#define INFINITE __longlong_as_double(0x7FF0000000000000LL)
#define UNDEFINED __longlong_as_double(0x7FF8000000000000LL)
// Errors that partly cancel may add up to this many times the root of the sum of their bounds squared. A rounding is
// bounded by a whole unit in the last place, so that is about seven standard deviations.
#define DEVIATIONS 2.0

struct alignas(16) Cell {
    double value, bound;
};

// A box of a step's elements, or else a constant.
struct Cells {
    Cell *data;
    double constant;
    int start[AXES], size[AXES], group[AXES];  // `group` elements of the reader share one of these
};

struct Rounding {
    double unit, least_step, lowest, highest;  // `unit` is the last place of the number 1
    i64 saturates;
};

struct Work {
    Cells result, a, b, c;
    Rounding rounding;
    Tensor tensor;
    double parameters[3], drift;
    i64 strides[AXES], source_strides[AXES];
    int mode, axis, channels, filters, flips, or_more;
    int terms[AXES], source_size[AXES], outermost_first[AXES];
    int image[3], response[3], taps[3], stride[3], pad[3], dilation[3];
};

struct Index {
    int at[AXES];
};

static __device__ int count_of(const Cells &c) { return c.size[0] * c.size[1] * c.size[2] * c.size[3] * c.size[4]; }

static __device__ Index index_in(const Cells &c, int number) {
    Index i;
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; axis--) {
        int rest = c.size[axis] == 1 ? number : number / c.size[axis];
        i.at[axis] = c.start[axis] + number - rest * c.size[axis], number = rest;
    }
    return i;
}

static __device__ int place_of(const Cells &c, const Index &i) {
    int place = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++)
        if (c.size[axis] > 1)
            place = place * c.size[axis] + (c.group[axis] == 1 ? i.at[axis] : i.at[axis] / c.group[axis]) - c.start[axis];
    return place;
}

static __device__ Cell cell_at(const Cells &c, const Index &i) { return c.data ? c.data[place_of(c, i)] : Cell{c.constant, 0}; }

static __device__ bool is_finite(double v) { return v - v == 0; }

static __device__ Cell rounded(Cell c, const Rounding &r) {
    if (!is_finite(c.value)) return {c.value, 0};
    if (!is_finite(c.bound)) return {UNDEFINED, 0};
    if (!r.saturates && fabs(c.value) + c.bound > r.highest) return {UNDEFINED, 0};
    c.value = fmin(fmax(c.value, r.lowest), r.highest);
    if (c.bound == 0) {  // so that indices, masks and inputs stay exact
        double steps = c.value == 0 ? 0 : c.value / fmax(ldexp(r.unit, ilogb(c.value)), r.least_step);
        if (steps == floor(steps)) return c;
    }
    return {c.value, c.bound + r.unit * (fabs(c.value) + c.bound) + r.least_step};
}

// ---- Tensors in memory

enum { PLAIN, RAGGED, PAGED };
enum { LEVELS = 256 };

struct Filling {
    Tensor tensor;
    double low, high;
};

// Gaps and padding get values too, since kernels load whole tiles.
extern "C" __global__ void fill(Filling f, Scan scan) {
    Changes changes = {};
    EACH(offset, f.tensor.span) {
        double share = (random_at(f.tensor, offset) % LEVELS + 0.5) / LEVELS;
        put_input(f.tensor, offset, f.low + (f.high - f.low) * share, scan, changes);
    }
    hand_in(scan, changes);
}

// Negative where it would lie outside the tensor.
static __device__ i64 offset_in(const Tensor &t, int mode, const Cells &steering, const Index &i) {
    i64 at[AXES] = {i.at[0], i.at[1], i.at[2], i.at[3], i.at[4]}, steered = mode == PLAIN ? 0 : cell_at(steering, i).value;
    if (mode == PAGED) at[0] = steered, at[2] %= t.size[2];
    if (mode == RAGGED) at[0] = 0;
    i64 offset = offset_at(t, at) + (mode == RAGGED ? steered : 0);
    return offset < t.span ? offset : -1;
}

extern "C" __global__ void read_tensor(Work w) {
    EACH(number, count_of(w.result)) {
        i64 offset = offset_in(w.tensor, w.mode, w.a, index_in(w.result, number));
        w.result.data[number] = {offset < 0 ? UNDEFINED : load(w.tensor, offset), 0};
    }
}

// Compares a tensor with the cells `a`, or stores them in it. `b` has the starts of a ragged one.
extern "C" __global__ void compare(Work w, Comparison c) {
    const Tensor &t = c.result;
    Counts counts = {};
    EACH(number, count_of(w.a)) {
        Index i = index_in(w.a, number);
        Cell cell = w.a.data[number];
        i64 at[AXES], element = 0, offset = offset_in(t, w.mode, w.b, i);
        if (!is_finite(cell.value) || offset < 0) continue;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) at[axis] = i.at[axis], element = element * t.size[axis] + i.at[axis];
        if (w.or_more && is_finite(load(t, offset))) cell.value = fmax(cell.value, load(t, offset));
        Expected expected = {clamp(t, cell.value), cell.bound, fabs(cell.value) > cell.bound};
        judge(c, at, element * ITEM, expected, counts, offset - offset_at(t, at));
    }
    hand_in(c.tally, counts);
}

// Copies the cells `a` to their place in the whole of their step.
extern "C" __global__ void keep(Work w) {
    EACH(number, count_of(w.a)) w.result.data[place_of(w.result, index_in(w.a, number))] = w.a.data[number];
}

extern "C" __global__ void view(Work w) {
    EACH(number, count_of(w.result)) {
        Index i = index_in(w.result, number), source;
        i64 offset = 0;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) offset += i.at[axis] * w.strides[axis];
        for (int rank = 0; rank < AXES; rank++) {
            int axis = w.outermost_first[rank];
            source.at[axis] = w.source_size[axis] > 1 ? offset / w.source_strides[axis] : 0;
            offset -= source.at[axis] * w.source_strides[axis];
        }
        w.result.data[number] = w.a.data[place_of(w.a, source)];
    }
}

// ---- Pointwise steps

enum {
    ADD, SUB, MUL, MIN, MAX, ADD_SQUARE, ABS, NEG, CEIL, FLOOR, IDENTITY, RELU_FWD, RELU_BWD, CMP_GT, CMP_GE, CMP_LT, CMP_LE,
    CMP_EQ, CMP_NEQ, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT, GEN_INDEX, BINARY_SELECT, MOD, DIV, RECIPROCAL, SQRT, RSQRT,
    EXP, POW, LOG, SIN, COS, TAN, ATAN2, TANH_FWD, ERF, SIGMOID_FWD, ELU_FWD, GELU_FWD, SOFTPLUS_FWD, SWISH_FWD,
    GELU_APPROX_TANH_FWD, TANH_BWD, SIGMOID_BWD, ELU_BWD, GELU_BWD, SOFTPLUS_BWD, SWISH_BWD, GELU_APPROX_TANH_BWD,
};

static __device__ double where(double condition, double yes, double no) { return condition != 0 ? yes : no; }

// Printed programs quote these lines, so each must be valid in C and in NumPy.
static __device__ double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static __device__ double curved(double x) { return tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)); }
static __device__ double steepness(double x) { return 0.7978845608028654 * (1 + 0.134145 * x * x); }
static __device__ double below(double x) { return (1 + erf(x * 0.7071067811865476)) / 2; }

static __device__ double value_of(int mode, double x, double b, double t, const double *p) {
    switch (mode) {
    case ADD: return x + b;
    case SUB: return x - b;
    case MUL: return x * b;
    case MIN: return where(x > b, b, x);
    case MAX: return where(x < b, b, x);
    case ADD_SQUARE: return x + b * b;
    case ABS: return fabs(x);
    case NEG: return -x;
    case CEIL: return ceil(x);
    case FLOOR: return floor(x);
    case IDENTITY: return x;
    case RELU_FWD: return where(x < p[0], p[0] + p[2] * (x - p[0]), where(x > p[1], p[1], x));
    case RELU_BWD: return b * where(x <= p[0], p[2], where(x < p[1], 1, 0));
    case CMP_GT: return where(x > b, 1, 0);
    case CMP_GE: return where(x >= b, 1, 0);
    case CMP_LT: return where(x < b, 1, 0);
    case CMP_LE: return where(x <= b, 1, 0);
    case CMP_EQ: return where(x == b, 1, 0);
    case CMP_NEQ: return where(x != b, 1, 0);
    case LOGICAL_AND: return where(x, where(b, 1, 0), 0);
    case LOGICAL_OR: return where(x, 1, where(b, 1, 0));
    case LOGICAL_NOT: return where(x, 0, 1);
    case BINARY_SELECT: return where(t, x, b);
    case MOD: return fmod(x, b);
    case DIV: return x / b;
    case RECIPROCAL: return 1 / x;
    case SQRT: return sqrt(x);
    case RSQRT: return 1 / sqrt(x);
    case EXP: return exp(x);
    case POW: return pow(x, b);
    case LOG: return log(x);
    case SIN: return sin(x);
    case COS: return cos(x);
    case TAN: return tan(x);
    case ATAN2: return atan2(x, b);
    case TANH_FWD: return tanh(x);
    case ERF: return erf(x);
    case SIGMOID_FWD: return sigmoid(x);
    case ELU_FWD: return where(x > 0, x, p[0] * (exp(x) - 1));
    case GELU_FWD: return x * below(x);
    case SOFTPLUS_FWD: return where(p[0] * x > 30, x, log(1 + exp(p[0] * x)) / p[0]);
    case SWISH_FWD: return x * sigmoid(p[0] * x);
    case GELU_APPROX_TANH_FWD: return x * (1 + curved(x)) / 2;
    case TANH_BWD: return b * (1 - tanh(x) * tanh(x));
    case SIGMOID_BWD: return b * sigmoid(x) * sigmoid(-x);
    case ELU_BWD: return b * where(x > 0, 1, p[0] * exp(x));
    case GELU_BWD: return b * (below(x) + x * 0.3989422804014327 * exp(-x * x / 2));
    case SOFTPLUS_BWD: return b * sigmoid(p[0] * x);
    case SWISH_BWD: return b * sigmoid(p[0] * x) * (1 + p[0] * x * sigmoid(-p[0] * x));
    case GELU_APPROX_TANH_BWD: return b * (1 + curved(x) + x * (1 - curved(x) * curved(x)) * steepness(x)) / 2;
    }
    return UNDEFINED;
}

// How far the GPU's fast functions may be off. Its tanh, which activations are built from, has about 11 bits.
static __device__ double approximation(int mode, double x, double b, double value) {
    const double FINE = 1.0 / (1 << 20), COARSE = 1.0 / (1 << 10);
    if (mode < MOD) return 0;
    if (mode == MOD) return FINE * fabs(x);
    if (mode <= RSQRT) return FINE * fabs(value);
    if (mode <= POW) return value == 0 ? 0 : FINE * fabs(value) * (2 + fabs(b) + fabs(log(fabs(value))));
    if (mode == LOG) return FINE * (1 + fabs(value));
    if (mode <= ATAN2) return FINE * (2 + fabs(x)) * (1 + value * value);
    if (mode == TANH_FWD) return FINE + COARSE * fabs(value);
    if (mode <= GELU_APPROX_TANH_FWD) return COARSE * (1 + fabs(x));
    return 2 * COARSE * (1 + fabs(x)) * fabs(b);
}

static __device__ double distance(double a, double b) { return a == b ? 0 : is_finite(a - b) ? fabs(a - b) : INFINITE; }

static __device__ Cell applied(int mode, Cell x, Cell b, Cell t, const double *p) {
    if (mode == BINARY_SELECT && t.value == t.value) {
        Cell chosen = t.value != 0 ? x : b;
        return t.bound < fabs(t.value) || !t.bound ? chosen : Cell{chosen.value, distance(x.value, b.value) + x.bound + b.bound};
    }
    if (x.value != x.value || b.value != b.value || t.value != t.value) return {UNDEFINED, 0};
    // Where a function jumps, a kernel may take either side.
    if (mode == MOD || mode == RELU_BWD || mode == ELU_BWD) x.bound += 1e-6 * fabs(x.value) + 1e-30;
    double value = value_of(mode, x.value, b.value, 0, p), bound = 0;
    if (!is_finite(value)) return {value, 0};
    double doubt = x.bound + b.bound;
    if (mode == CMP_EQ || mode == CMP_NEQ) return {value, doubt && distance(x.value, b.value) <= doubt ? 1.0 : 0.0};
    if (mode >= LOGICAL_AND && mode <= LOGICAL_NOT) return {value, doubt ? 1.0 : 0.0};
    if ((mode == DIV && b.bound >= fabs(b.value)) || (mode == RECIPROCAL && x.bound >= fabs(x.value))) return {UNDEFINED, 0};
    // The function is tried at the corners of what its operands may be.
#pragma unroll 1
    for (int corner = 0; corner < 4 && doubt; corner++) {
        if ((corner & 1 && !x.bound) || (corner & 2 && !b.bound)) continue;
        double moved_x = x.value + (corner & 1 ? x.bound : -x.bound), moved_b = b.value + (corner & 2 ? b.bound : -b.bound);
        bound = fmax(bound, distance(value_of(mode, moved_x, moved_b, 0, p), value));
    }
    return {value, bound + approximation(mode, x.value, b.value, value)};
}

extern "C" __global__ void pointwise(Work w) {
    EACH(number, count_of(w.result)) {
        Index i = index_in(w.result, number);
        Cell cell = {0, 0};
#pragma unroll
        for (int axis = 0; axis < AXES; axis++)
            if (axis == w.axis) cell.value = i.at[axis];
        if (w.mode != GEN_INDEX) cell = applied(w.mode, cell_at(w.a, i), cell_at(w.b, i), cell_at(w.c, i), w.parameters);
        w.result.data[number] = rounded(cell, w.rounding);
    }
}

// ---- Sums

// Along the one axis that has several terms. The mode is ADD, MUL, MIN or MAX.
extern "C" __global__ void reduce(Work w) {
    EACH(number, count_of(w.result)) {
        Index i = index_in(w.result, number);
        int terms = 0, apart = 1;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            if (terms) apart *= w.a.size[axis];
            if (w.terms[axis] == 1) continue;
            i.at[axis] *= w.terms[axis], terms = w.source_size[axis] - i.at[axis];
            if (terms > w.terms[axis]) terms = w.terms[axis];
        }
        const Cell *term = w.a.data + place_of(w.a, i);
        Cell total = *term;
        double sizes = fabs(total.value), squares = total.bound * total.bound;
        while (term += apart, --terms) {
            Cell next = *term;
            if (w.mode == ADD) total = {total.value + next.value, total.bound + next.bound};
            else if (w.mode == MUL) total = rounded(applied(MUL, total, next, {0, 0}, w.parameters), w.rounding);
            else {
                bool leads = next.value != next.value || (w.mode == MAX ? next.value > total.value : next.value < total.value);
                total = {leads ? next.value : total.value, fmax(total.bound, next.bound)};
            }
            sizes += fabs(next.value), squares += next.bound * next.bound;
        }
        // A kernel may add up far more terms in a row than one step does here.
        if (w.mode == ADD) total.bound = fmin(total.bound, DEVIATIONS * sqrt(squares)) + 32 * w.rounding.unit * sizes;
        w.result.data[number] = rounded(total, w.rounding);
    }
}

struct Sum {
    double value, variance;
};

static __device__ void add_product(Sum &sum, const Cell &a, const Cell &b, double drift) {
    double of_b = b.bound * b.bound, b_squared = b.value * b.value;
    sum.value += a.value * b.value;
    sum.variance += a.value * a.value * (of_b + drift * drift * b_squared);
    sum.variance += a.bound * a.bound * (b_squared + of_b);
}

static __device__ Cell finished(const Sum &sum, const Work &w) {
    return rounded({sum.value, DEVIATIONS * sqrt(sum.variance) + w.drift * fabs(sum.value)}, w.rounding);
}

enum { TILE = 4 };

// `axis` is that of the rows. A thread takes TILE rows in a row, and TILE columns that lie far apart.
extern "C" __global__ void product(Work w) {
    int rows = w.result.size[w.axis], columns = w.result.size[w.axis + 1], terms = w.b.size[w.axis];
    int down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE, b_row = w.b.size[w.axis + 1];
    EACH(number, (i64)(count_of(w.result) / rows / columns) * down * across) {
        i64 matrix = number;
        int column = take(matrix, across), row = TILE * take(matrix, down);
        Index in_a = index_in(w.result, matrix * rows * columns), in_b = in_a;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            if (axis == w.axis + 1) in_a.at[axis] = 0;
            if (axis == w.axis) in_b.at[axis] = 0;
        }
        const Cell *a[TILE], *b[TILE];
#pragma unroll
        for (int t = 0; t < TILE; t++) {
            a[t] = w.a.data + place_of(w.a, in_a) + (i64)(row + t < rows ? row + t : row) * terms;
            b[t] = w.b.data + place_of(w.b, in_b) + (column + t * across < columns ? column + t * across : column);
        }
        Sum sums[TILE][TILE] = {};
        for (int k = 0; k < terms; k++) {
#pragma unroll
            for (int t = 0; t < TILE * TILE; t++)
                add_product(sums[t / TILE][t % TILE], a[t / TILE][k], b[t % TILE][k * b_row], w.drift);
        }
#pragma unroll
        for (int t = 0; t < TILE * TILE; t++) {
            int i = row + t / TILE, j = column + t % TILE * across;
            if (i < rows && j < columns) w.result.data[(matrix * rows + i) * columns + j] = finished(sums[t / TILE][t % TILE], w);
        }
    }
}

// ---- Windows that move over an image

// The element of the image that tap number `tap` of this element of the response lies on. False in the padding.
static __device__ bool on_image(const Work &w, const Index &response, int tap, Index &image) {
    bool inside = true;
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) {
        int at = response.at[2 + axis] * w.stride[axis] - w.pad[axis] + tap % w.taps[axis] * w.dilation[axis];
        image.at[2 + axis] = at, tap /= w.taps[axis], inside = inside && at >= 0 && at < w.image[axis];
    }
    return inside;
}

// The reverse. False where no element of the response has this tap there.
static __device__ bool of_response(const Work &w, const Index &image, int tap, Index &response) {
    bool exists = true;
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) {
        int shifted = image.at[2 + axis] + w.pad[axis] - tap % w.taps[axis] * w.dilation[axis], at = shifted / w.stride[axis];
        response.at[2 + axis] = at, tap /= w.taps[axis];
        exists = exists && shifted >= 0 && at * w.stride[axis] == shifted && at < w.response[axis];
    }
    return exists;
}

static __device__ int taps_of(const Work &w) { return w.taps[0] * w.taps[1] * w.taps[2]; }

static __device__ int pixels_of(const Cells &c) { return c.size[2] * c.size[3] * c.size[4]; }

static __device__ void add_products(Sum &sum, const Cell *a, int a_apart, const Cell *b, int b_apart, int terms, double drift) {
    for (int k = 0; k < terms; k++) add_product(sum, a[k * a_apart], b[k * b_apart], drift);
}

enum { FORWARD, DATA, FILTER };

extern "C" __global__ void convolve(Work w) {
    int taps = taps_of(w), a_pixels = pixels_of(w.a), b_pixels = pixels_of(w.b);
    EACH(number, count_of(w.result)) {
        Index i = index_in(w.result, number), other = i;
        Sum sum = {};
        for (int tap = 0; w.mode != FILTER && tap < taps; tap++) {
            int weight = w.flips ? taps - 1 - tap : tap;
            if (w.mode == FORWARD && on_image(w, i, tap, other)) {
                other.at[1] = i.at[1] / w.filters * w.channels;
                const Cell *filter = w.b.data + place_of(w.b, {{i.at[1]}}) + weight;
                add_products(sum, w.a.data + place_of(w.a, other), a_pixels, filter, taps, w.channels, w.drift);
            } else if (w.mode == DATA && of_response(w, i, tap, other)) {
                other.at[1] = i.at[1] / w.channels * w.filters;
                const Cell *filter = w.b.data + place_of(w.b, {{other.at[1], i.at[1] % w.channels}}) + weight;
                add_products(sum, w.a.data + place_of(w.a, other), a_pixels, filter, taps * w.channels, w.filters, w.drift);
            }
        }
        int weight = (i.at[2] * w.taps[1] + i.at[3]) * w.taps[2] + i.at[4];
        for (int pixel = 0; w.mode == FILTER && pixel < b_pixels; pixel++) {
            Index response = index_in(w.b, pixel), image = {{0, i.at[0] / w.filters * w.channels + i.at[1]}};
            response.at[1] = i.at[0];
            if (on_image(w, response, w.flips ? taps - 1 - weight : weight, image))
                add_products(sum, w.a.data + place_of(w.a, image), w.a.size[1] * a_pixels, w.b.data + place_of(w.b, response),
                             w.b.size[1] * b_pixels, w.a.size[0], w.drift);
        }
        w.result.data[number] = finished(sum, w);
    }
}

enum { POOL_MAX, FIRST_MAX, ONLY_MAX, AVERAGE, AVERAGE_INSIDE, DOUBLED, BACK_MAX, BACK_AVERAGE, BACK_AVERAGE_INSIDE };

static __device__ Cell largest_in_window(const Work &w, const Index &i) {
    Index image = i;
    Cell largest = {-INFINITE, 0};
    double place = UNDEFINED, second = -INFINITE;
    for (int tap = 0; tap < taps_of(w); tap++) {
        if (!on_image(w, i, tap, image)) continue;
        Cell next = cell_at(w.a, image);
        if (next.value != next.value) return next;
        second = fmax(second, fmin(next.value, largest.value));
        if (next.value > largest.value) largest.value = next.value, place = tap;
        largest.bound = fmax(largest.bound, next.bound);
    }
    if (w.mode == POOL_MAX) return largest;
    bool is_close = largest.value - second <= 2 * largest.bound && (w.mode == ONLY_MAX || largest.bound > 0);
    return {is_close ? UNDEFINED : place, 0};
}

static __device__ double share_in_average(const Work &w, const Index &response) {
    if (w.mode == AVERAGE || w.mode == BACK_AVERAGE) return 1.0 / taps_of(w);
    Index image;
    int inside = 0;
    for (int tap = 0; tap < taps_of(w); tap++) inside += on_image(w, response, tap, image);
    return 1.0 / inside;
}

// What the element `other` of the operand counts for, where this tap leads to one.
static __device__ double weight_of_tap(const Work &w, const Index &i, int tap, Index &other) {
    if (w.mode == DOUBLED) {
        // An even index lies on an element, and an odd one halfway to the next.
        for (int axis = 0; axis < 2; axis++, tap /= 2) {
            int at = (i.at[2 + axis] + tap % 2) / 2;
            other.at[2 + axis] = at < w.image[axis] ? at : at - 1;
        }
        return 0.25;
    }
    if (w.mode < BACK_MAX) return on_image(w, i, tap, other) ? share_in_average(w, i) : 0;
    if (!of_response(w, i, tap, other)) return 0;
    if (w.mode != BACK_MAX) return share_in_average(w, other);
    double place = cell_at(w.b, other).value;
    return place == place ? place == tap : UNDEFINED;
}

extern "C" __global__ void resample(Work w) {
    EACH(number, count_of(w.result)) {
        Index i = index_in(w.result, number), other = i;
        Cell total = w.mode <= ONLY_MAX ? largest_in_window(w, i) : Cell{0, 0};
        for (int tap = 0; w.mode > ONLY_MAX && tap < taps_of(w); tap++) {
            double weight = weight_of_tap(w, i, tap, other);
            if (weight == 0) continue;
            Cell term = cell_at(w.a, other);
            total.value += weight * term.value;
            total.bound += weight * term.bound + w.rounding.unit * (fabs(weight * term.value) + fabs(total.value));
        }
        w.result.data[number] = rounded(total, w.rounding);
    }
}
