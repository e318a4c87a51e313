/* These are the operations between a layer's matrix products, and their gradients. Each makes one pass over memory.
   A row is one token. */

#include "vectors.h"

INLINE float inverse_root(const real *row, int64_t width) {
    vec squares = {0};
    BY(LANES, i, width) squares += load(row + i) * load(row + i);
    return 1 / sqrtf(sum_of(squares) / width + (float)EPSILON);
}

void norm(real *out, const real *x, const real *weight, int64_t rows, int64_t width, int64_t threads) {
    PARALLEL DIVIDED BY(width, at, rows * width) {
        float scale = inverse_root(x + at, width);
        BY(LANES, i, width) store(out + at + i, load(x + at + i) * scale * load(weight + i));
    }
}

/* Each thread adds its share of the weight's gradient to a row of `d_weights`. */
void norm_back(real *d_x, float *d_weights, const real *d_out, const real *x, const real *weight, int64_t rows,
               int64_t width, int64_t threads) {
    PARALLEL DIVIDED BY(width, at, rows * width) {
        float scale = inverse_root(x + at, width), *d_weight = d_weights + omp_get_thread_num() * width;
        vec along = {0};
        BY(LANES, i, width) {
            vec part = load(d_out + at + i) * load(x + at + i) * scale;
            *(vec *)(d_weight + i) += part, along += part * load(weight + i);
        }
        float back = sum_of(along) / width * scale;
        BY(LANES, i, width) store(d_x + at + i, (load(d_out + at + i) * load(weight + i) - load(x + at + i) * back) * scale);
    }
}

/* Applies rotary positions. With `sign` -1 it rotates back, which is the gradient. */
void rotate(real *out, const real *x, const real *cos, const real *sin, int64_t tokens, int64_t heads, int64_t sign,
            int64_t threads) {
    PARALLEL DIVIDED FOR(head, tokens * heads) BY(LANES, i, SIZE / 2) {
        int64_t at = head * SIZE + i, angle = head / heads * SIZE + i;
        vec low = load(x + at), high = load(x + at + SIZE / 2), c = load(cos + angle), s = load(sin + angle) * (float)sign;
        store(out + at, low * c - high * s), store(out + at + SIZE / 2, high * c + low * s);
    }
}

/* The rows of `gate` and `up`, and of their gradients, are `stride` apart, since they may be the halves of one tensor. */
void gated(real *out, const real *gate, const real *up, int64_t stride, int64_t rows, int64_t threads) {
    PARALLEL DIVIDED FOR(n, rows) BY(LANES, i, INNER) {
        vec g = load(gate + n * stride + i);
        store(out + n * INNER + i, g * sigmoid(g) * load(up + n * stride + i));
    }
}

void gated_back(real *d_gate, real *d_up, const real *d_out, const real *gate, const real *up, int64_t stride, int64_t rows,
                int64_t threads) {
    PARALLEL DIVIDED FOR(n, rows) BY(LANES, i, INNER) {
        int64_t at = n * stride + i;
        vec g = load(gate + at), open = sigmoid(g), d = load(d_out + n * INNER + i) * open;
        store(d_gate + at, d * load(up + at) * (1 + g * (1 - open))), store(d_up + at, d * g);
    }
}

/* A log-probability is (logit - top) * scale - rest, where `scale` is 1 / temperature.
   This finds each row's largest logit, `top`, and the log of its softmax's denominator, `rest`. */
void normalisers(float *tops, float *rests, const real *logits, const float *scale, int64_t rows, int64_t threads) {
    PARALLEL DIVIDED FOR(n, rows) {
        const real *row = logits + n * VOCABULARY;
        vec highest = load(row);
        BY(LANES, i, VOCABULARY) highest = larger(highest, load(row + i));
        float top = largest(highest);
        double total = 0;
        BY(1024, start, VOCABULARY) { /* sums in chunks, so that small terms are not lost beside a large one */
            vec part = {0};
            BY(LANES, i, LEAST(1024, VOCABULARY - start)) part += exponential((load(row + start + i) - top) * *scale);
            total += sum_of(part);
        }
        tops[n] = top, rests[n] = log(total);
    }
}

/* Writes each row's probabilities, multiplied by the row's factor. */
void probabilities(real *out, const real *logits, const float *tops, const float *rests, const float *factors,
                   const float *scale, int64_t rows, int64_t threads) {
    PARALLEL DIVIDED FOR(n, rows) BY(LANES, i, VOCABULARY) {
        vec logprob = (load(logits + n * VOCABULARY + i) - tops[n]) * *scale - rests[n];
        store(out + n * VOCABULARY + i, exponential(logprob) * factors[n]);
    }
}
