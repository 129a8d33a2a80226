// One thread for each element, as in a framework's own copy. The struct is mirrored in conversion.py.

#include "common.cuh"

struct Swap {
    const char *source;
    char *copy;
    i64 outer, rows, columns, inner, bytes;
};

// [outer, rows, columns, inner] becomes [outer, columns, rows, inner]. There are fewer than 2^31 elements.
extern "C" __global__ void swap_axes(Swap swap) {
    unsigned rows = swap.rows, columns = swap.columns, inner = swap.inner;
    EACH(i, swap.outer * rows * columns * inner) {
        unsigned run = (unsigned)i / inner, line = run / rows, item = line / columns;
        unsigned from = ((item * rows + run % rows) * columns + line % columns) * inner + (unsigned)i % inner;
        store_bits(swap.copy, i, swap.bytes, load_bits(swap.source, from, swap.bytes));
    }
}
