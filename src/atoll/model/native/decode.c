/* The sampler's forward pass over a trie. sample/kernel.py calls it.

Each lane of a vector is one token, and LANES tokens make a panel: an activation is [panels][features] vectors. So a
weight is read in place, once, and broadcast to all tokens, while the next weights are fetched from memory. */

#include "vectors.h"

enum {
    STRIP = 9,               /* panels that stay in the cache while a whole weight passes */
    PACK = 4 / sizeof(real), /* features that one instruction multiplies in each lane */
};

/* In the order of `PARTS`. A bias or a head's norm may be null. The cache is in fp32, as [KEY_HEADS][slots][SIZE]. */
typedef struct {
    real *norm, *q, *q_bias, *k, *k_bias, *v, *v_bias, *q_norm, *k_norm, *o, *mlp_norm, *gate, *up, *down;
} Layer;
typedef struct { float *keys, *values; } Cache;
/* In attention a lane is one token's query for one of the GROUP heads that share keys, and LANES of those make a bundle.
   This is a slot that a bundle attends to, with a bit for each lane that sees it. */
typedef struct { int64_t slot, lanes; } Key;

const int lanes = LANES;

#if BF16
INLINE vec multiply_add(vec sum, const real *w, vec x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)_mm512_set1_epi32(*(const int32_t *)w));
}

/* Readies a panel for `linear`: its first half then holds pairs of features, rounded to bf16. */
INLINE void pack(vec *x, int64_t width) {
    FOR(i, width / 2) {
        bits low = (bits)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(x[2 * i]));
        x[i] = (vec)(low | (bits)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(x[2 * i + 1])) << 16);
    }
}
#else
INLINE vec multiply_add(vec sum, const real *w, vec x) { return sum + *w * x; }
INLINE void pack(vec *x, int64_t width) {}
#endif

INLINE void normalise(vec *out, const vec *x, const real *weight, int64_t width) {
    vec scale = {0};
    FOR(i, width) scale += x[i] * x[i];
    FOR(lane, LANES) scale[lane] = 1 / sqrtf(scale[lane] / width + (float)EPSILON);
    FOR(i, width) out[i] = x[i] * scale * widen(weight[i]);
}

INLINE void tile(vec *out, const vec *x, const real *w, const real *bias, int add, int panels, int from, int to) {
    vec sum[ROWS][TILE] = {0};
    FOR(i, from / PACK) {
        __builtin_prefetch(w + ROWS * (from + i * PACK), 0, 2);
        UNROLLED(row, ROWS) UNROLLED(p, panels)
            sum[row][p] = multiply_add(sum[row][p], w + row * from + i * PACK, x[p * from + i]);
    }
    UNROLLED(row, ROWS) UNROLLED(p, panels)
        out[p * to + row] = sum[row][p] + (add ? out[p * to + row] : (vec){0}) + (bias ? widen(bias[row]) : 0);
}

/* out = x w' + bias, or with `add` that is added to out. Each thread takes one stretch of the weight. */
static void linear(vec *out, const vec *x, const real *w, const real *bias, int add, int panels, int from, int to) {
    for (int64_t start = 0; start < panels; start += STRIP) {
        int64_t stop = LEAST(panels, start + STRIP);
        DIVIDED for (int64_t row = 0; row < to; row += ROWS)
            for (int64_t p = start, count; p < stop; p += count) {
                count = stop - p == TILE + 1 ? 2 : LEAST(stop - p, TILE); /* a lone panel is slow */
                UNROLLED(n, TILE) if (count == n + 1) /* one copy of the code for each count */
                    tile(out + p * to + row, x + p * from, w + row * from, bias ? bias + row : 0, add, n + 1, from, to);
            }
    }
}

static void normalise_all(vec *out, const vec *x, const real *weight, int64_t panels) {
    DIVIDED BY(WIDTH, at, panels * WIDTH) normalise(out + at, x + at, weight, WIDTH), pack(out + at, WIDTH);
}

/* One head of one panel: its norm, and then its rotation. */
static void place(vec *head, const real *norm, const vec *cos, const vec *sin) {
    if (norm) normalise(head, head, norm, SIZE);
    FOR(i, SIZE / 2) {
        vec low = head[i], high = head[i + SIZE / 2];
        head[i] = low * cos[i] - high * sin[i];
        head[i + SIZE / 2] = high * cos[i] + low * sin[i];
    }
}

/* A bundle of queries, in place. The softmax goes a block of keys at a time, and rescales what came before. */
static void attend(vec *q, int64_t bundle, const float *keys, const float *values, const Key *list, int64_t count) {
    ALIGNED vec head[SIZE], sum[SIZE] = {0}, total = {0}, highest = total - 1e30f, score[KEYS];
    float *query[LANES];
    bits own;
    FOR(lane, LANES) {
        int64_t token = (bundle * LANES + lane) / GROUP, member = (bundle * LANES + lane) % GROUP;
        query[lane] = (float *)(q + token / LANES * QUERIES + member * SIZE) + token % LANES;
        FOR(i, SIZE) head[i][lane] = query[lane][i * LANES];
        own[lane] = 1 << lane;
    }
    for (; count > 0; count -= KEYS, list += KEYS) {
        int64_t block = LEAST(count, KEYS);
        vec top = highest;
        for (int64_t first = 0; first < block; first += 8) {
            const float *key[8];
            vec dot[8] = {0};
            UNROLLED(n, 8) key[n] = keys + list[first + n < block ? first + n : first].slot * SIZE;
            UNROLLED(n, 8) if (first + n + 8 < count) for (int i = 0; i < SIZE; i += 16) {
                __builtin_prefetch(keys + list[first + n + 8].slot * SIZE + i, 0, 2);
                __builtin_prefetch(values + (key[n] - keys) + i, 0, 2);
            }
            FOR(i, SIZE) UNROLLED(n, 8) dot[n] += key[n][i] * head[i];
            UNROLLED(n, 8) score[first + n] = dot[n] * (float)SCALE;
        }
        FOR(n, block) {
            score[n] = choose((own & (int32_t)list[n].lanes) != 0, score[n], all(-INFINITY));
            top = larger(score[n], top);
        }
        vec rescale = exponential(highest - top);
        highest = top, total *= rescale;
        FOR(n, block) total += score[n] = exponential(score[n] - top);
        for (int first = 0; first < SIZE; first += 8) {
            vec part[8];
            UNROLLED(i, 8) part[i] = sum[first + i] * rescale;
            FOR(n, block) UNROLLED(i, 8) part[i] += values[list[n].slot * SIZE + first + i] * score[n];
            UNROLLED(i, 8) sum[first + i] = part[i];
        }
    }
    FOR(i, SIZE) sum[i] /= choose(total > 0, total, total + 1); /* a lane with no token sees no key */
    FOR(lane, LANES) FOR(i, SIZE) query[lane][i * LANES] = sum[i][lane];
}

/* Turns the embeddings in `x` into the last layer's output, and writes each token's key and value to its slot.
   Bundle b attends to list[starts[b]] up to list[starts[b + 1]]. `spare` holds the activations below. */
void body(vec *x, const vec *cos, const vec *sin, const int64_t *written, const Key *list, const int64_t *starts,
          const Layer *layers, const Cache *caches, vec *spare, int64_t depth, int64_t slots, int64_t tokens,
          int64_t threads) {
    int64_t panels = (tokens + LANES - 1) / LANES, bundles = (tokens * GROUP + LANES - 1) / LANES;
    vec *normed = spare, *q = normed + panels * WIDTH, *k = q + panels * QUERIES, *v = k + panels * SHARED;
    vec *gate = v + panels * SHARED, *up = gate + panels * INNER;
    PARALLEL FOR(number, depth) {
        Layer w = layers[number];
        Cache cache = caches[number];
        normalise_all(normed, x, w.norm, panels);
        linear(q, normed, w.q, w.q_bias, 0, panels, WIDTH, QUERIES);
        linear(k, normed, w.k, w.k_bias, 0, panels, WIDTH, SHARED);
        linear(v, normed, w.v, w.v_bias, 0, panels, WIDTH, SHARED);
        DIVIDED FOR(n, panels * KEY_HEADS) {
            int64_t p = n / KEY_HEADS;
            FOR(member, GROUP) place(q + (n * GROUP + member) * SIZE, w.q_norm, cos + p * SIZE, sin + p * SIZE);
            place(k + n * SIZE, w.k_norm, cos + p * SIZE, sin + p * SIZE);
            FOR(lane, LEAST(tokens - p * LANES, LANES)) {
                int64_t at = (n % KEY_HEADS * slots + written[p * LANES + lane]) * SIZE;
                FOR(i, SIZE) cache.keys[at + i] = k[n * SIZE + i][lane], cache.values[at + i] = v[n * SIZE + i][lane];
            }
        }
        DIVIDED FOR(n, KEY_HEADS * bundles) { /* by head, so that a thread's keys stay in its cache */
            int64_t head = n / bundles, b = n % bundles, at = head * slots * SIZE, count = starts[b + 1] - starts[b];
            attend(q + head * GROUP * SIZE, b, cache.keys + at, cache.values + at, list + starts[b], count);
        }
        if (BF16) DIVIDED FOR(p, panels) pack(q + p * QUERIES, QUERIES);
        linear(x, q, w.o, 0, 1, panels, QUERIES, WIDTH);
        normalise_all(normed, x, w.mlp_norm, panels);
        linear(gate, normed, w.gate, 0, 0, panels, WIDTH, INNER);
        linear(up, normed, w.up, 0, 0, panels, WIDTH, INNER);
        DIVIDED FOR(i, panels * INNER) gate[i] *= sigmoid(gate[i]) * up[i];
        if (BF16) DIVIDED FOR(p, panels) pack(gate + p * INNER, INNER);
        linear(x, gate, w.down, 0, 1, panels, INNER, WIDTH);
    }
}

/* Writes logits as [tokens][VOCABULARY]. `spare` has room for them as panels. */
void head(float *logits, vec *x, const real *norm, const real *w, vec *spare, int64_t tokens, int64_t threads) {
    int64_t panels = (tokens + LANES - 1) / LANES;
    PARALLEL {
        normalise_all(x, x, norm, panels);
        linear(spare, x, w, 0, 0, panels, WIDTH, VOCABULARY);
        DIVIDED for (int64_t first = 0; first < VOCABULARY; first += ROWS)
            FOR(token, tokens) UNROLLED(i, ROWS)
                logits[token * VOCABULARY + first + i] = spare[token / LANES * VOCABULARY + first + i][token % LANES];
    }
}
