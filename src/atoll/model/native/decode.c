/* This is the sampler's forward pass over a trie. sample/native.py calls it.

Each lane of a vector is one token, and LANES tokens make a panel: an activation is [panels][features] vectors. So a
weight is read in place, once, and broadcast to all tokens, while the next weights are fetched from memory. */

#include "vectors.h"

enum {
    STRIP = 9,               /* this many panels stay in the cache while a whole weight is read */
    FEW = LANES / 2,         /* for up to this many tokens, `narrow` is faster in fp32 */
    PACK = 4 / sizeof(real), /* one instruction multiplies this many features in each lane */
};

/* In a linear layer, `a` and `b` are a LoRA adapter's two matrices. They and the bias may be null. */
typedef struct { real *weight, *bias, *a, *b; } Linear;
/* `q_norm` and `k_norm` may be null. */
typedef struct {
    real *norm, *q_norm, *k_norm, *mlp_norm;
    Linear q, k, v, o, gate, up, down;
} Layer;
typedef struct { int64_t start, count; } Path;
#define WAIT _Pragma("omp barrier")

const int lanes = LANES;

#if BF16
INLINE vec multiply_add(vec sum, const real *w, vec x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)_mm512_set1_epi32(*(const int32_t *)w));
}

/* Prepares a panel for `linear`: its first half then holds pairs of features, rounded to bf16. */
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

/* Writes one feature of a product. Unless `add` is 0, that multiple of it is added to what is there. */
INLINE void put(vec *out, vec product, const real *bias, int row, float add) {
    if (bias) product += widen(bias[row]);
    *out = add ? *out + add * product : product;
}

/* Lane n of the result is the sum of the lanes of parts[n]. */
INLINE vec sums_of(vec parts[LANES]) {
    _Pragma("GCC unroll 4") for (int count = LANES / 2; count; count /= 2) UNROLLED(n, count) {
        vec a = parts[2 * n], b = parts[2 * n + 1];
        parts[n] = __builtin_shuffle(a, b, 2 * ORDER) + __builtin_shuffle(a, b, 2 * ORDER + 1);
    }
    return parts[0];
}

/* Does what `linear` does, for too few tokens to fill the lanes. Here lanes are features, for four tokens at a time. */
static void narrow(vec *out, const vec *x, const real *w, const real *bias, float add, int tokens, int from, int to) {
    enum { DOWN = LANES / 4 };
    int fours = (tokens + 3) / 4, span = from / LANES;
    ALIGNED vec rows[4 * fours][span];
    FOR(i, from) FOR(token, 4 * fours) FLOATS(rows[token])[i] = x[i][token];
    _Pragma("omp for schedule(static) nowait") BY(DOWN, row, to) {
        vec result[DOWN] = {0};
        FOR(four, fours) {
            vec dots[LANES] = {0};
            FOR(i, span) UNROLLED(r, DOWN) {
                const real *at = w + (row + r) * from + i * LANES;
                __builtin_prefetch(at + 2 * DOWN * from, 0, 2);
                UNROLLED(t, 4) dots[4 * r + t] += load(at) * rows[4 * four + t][i];
            }
            vec sums = sums_of(dots);
            bits these = ORDER / 4 == (int32_t)four;
            UNROLLED(r, DOWN) result[r] = choose(these, __builtin_shuffle(sums, ORDER % 4 + 4 * (int32_t)r), result[r]);
        }
        UNROLLED(r, DOWN) put(out + row + r, result[r], bias, row + r, add);
    }
}

INLINE void tile(vec *out, const vec *x, const real *w, const real *bias, float add, int panels, int from, int to) {
    const int turns = panels == 1 ? 2 : 1; /* a single panel gets two sums, so that additions can overlap */
    vec sum[ROWS][TILE] = {0};
    BY(turns, first, from / PACK) {
        __builtin_prefetch(w + ROWS * (from + first * PACK), 0, 2);
        UNROLLED(turn, turns) {
            int64_t i = first + turn;
            vec features[TILE];
            UNROLLED(p, panels) features[p] = in_register(x[p * from + i]);
            UNROLLED(row, ROWS) UNROLLED(p, panels)
                sum[row][p + turn] = multiply_add(sum[row][p + turn], w + row * from + i * PACK, features[p]);
        }
    }
    UNROLLED(row, ROWS) UNROLLED(p, panels)
        put(out + p * to + row, turns == 2 ? sum[row][0] + sum[row][1] : sum[row][p], bias, row, add);
}

/* Puts x w' + bias into out. Each thread takes one stretch of the weight, and does not wait for the others. */
static void linear(vec *out, const vec *x, const real *w, const real *bias, float add, int tokens, int from, int to) {
    if (!BF16 && tokens <= FEW) return narrow(out, x, w, bias, add, tokens, from, to);
    for (int64_t panels = (tokens + LANES - 1) / LANES, start = 0; start < panels; start += STRIP) {
        int64_t stop = LEAST(panels, start + STRIP);
        _Pragma("omp for schedule(static) nowait") BY(ROWS, row, to)
            for (int64_t p = start, count; p < stop; p += count) {
                count = stop - p == TILE + 1 ? 2 : LEAST(stop - p, TILE); /* avoids leaving a single panel, which is slow */
                UNROLLED(n, TILE) if (count == n + 1) /* makes one copy of the code for each count */
                    tile(out + p * to + row, x + p * from, w + row * from, bias ? bias + row : 0, add, n + 1, from, to);
            }
    }
}

/* Does what `linear` does, and adds the adapter if there is one. `low` has room for x a', which is `rank` wide. */
static void project(vec *out, const vec *x, Linear w, vec *low, int rank, float add, int tokens, int from, int to) {
    linear(out, x, w.weight, w.bias, add, tokens, from, to);
    if (!w.a) return;
    linear(low, x, w.a, 0, 0, tokens, from, rank);
    WAIT;
    if (BF16) DIVIDED FOR(p, (tokens + LANES - 1) / LANES) pack(low + p * rank, rank);
    linear(out, low, w.b, 0, add ? add : 1, tokens, rank, to);
    WAIT;
}

static void normalise_all(vec *out, const vec *x, const real *weight, int64_t panels) {
    DIVIDED BY(WIDTH, at, panels * WIDTH) normalise(out + at, x + at, weight, WIDTH), pack(out + at, WIDTH);
}

/* Applies the norm, and then the rotary positions, to one head of one panel. */
static void place(vec *head, const real *norm, const vec *cos, const vec *sin) {
    if (norm) normalise(head, head, norm, SIZE);
    FOR(i, SIZE / 2) {
        vec low = head[i], high = head[i + SIZE / 2];
        head[i] = low * cos[i] - high * sin[i];
        head[i + SIZE / 2] = high * cos[i] + low * sin[i];
    }
}

/* Replaces one token's queries for one key head with their attention output. Here lanes are features, since each token
   has keys of its own. The softmax takes a block of keys at a time, and rescales the sums of the earlier blocks. */
static void attend(vec *q, int lane, const vec *keys, const vec *values, const int64_t *slots, int64_t count) {
    ALIGNED vec query[GROUP][SPAN], sum[GROUP][SPAN] = {0}, total[GROUP] = {0}, score[GROUP][KEYS / LANES];
    float highest[GROUP];
    FOR(i, GROUP * SIZE) FLOATS(query)[i] = q[i][lane] * (float)SCALE;
    FOR(member, GROUP) highest[member] = -1e30f;
    for (; count > 0; count -= KEYS, slots += KEYS) {
        int64_t block = LEAST(count, KEYS), chunks = (block + LANES - 1) / LANES;
        FOR(chunk, chunks) {
            vec dots[GROUP][LANES];
            FOR(n, LANES) {
                int64_t at = slots[LEAST(chunk * LANES + n, count - 1)] * SPAN;
                int64_t later = slots[LEAST(chunk * LANES + n + LANES, count - 1)] * SPAN;
                UNROLLED(i, SIZE / 16) __builtin_prefetch(FLOATS(keys + later) + 16 * i, 0, 2);
                UNROLLED(i, SIZE / 16) __builtin_prefetch(FLOATS(values + at) + 16 * i, 0, 2);
                UNROLLED(member, GROUP) {
                    vec dot = query[member][0] * keys[at];
                    UNROLLED(i, SPAN - 1) dot += query[member][i + 1] * keys[at + i + 1];
                    dots[member][n] = dot;
                }
            }
            bits there = ORDER < (int32_t)(block - chunk * LANES);
            FOR(member, GROUP) score[member][chunk] = choose(there, sums_of(dots[member]), all(-INFINITY));
        }
        FOR(member, GROUP) {
            vec tops = all(highest[member]);
            FOR(chunk, chunks) tops = larger(score[member][chunk], tops);
            float top = largest(tops);
            vec rescale = exponential(all(highest[member] - top));
            highest[member] = top, total[member] *= rescale;
            FOR(i, SPAN) sum[member][i] *= rescale;
            FOR(chunk, chunks) total[member] += score[member][chunk] = exponential(score[member][chunk] - top);
        }
        enum { WIDE = SPAN % 4 || GROUP > ROWS / 2 + 1 ? 2 : 4 }; /* this many vectors of a sum stay in registers */
        BY(WIDE, first, SPAN) {
            vec part[GROUP][WIDE];
            UNROLLED(member, GROUP) UNROLLED(i, WIDE) part[member][i] = sum[member][first + i];
            FOR(n, block) UNROLLED(member, GROUP) UNROLLED(i, WIDE)
                part[member][i] += FLOATS(score[member])[n] * values[slots[n] * SPAN + first + i];
            UNROLLED(member, GROUP) UNROLLED(i, WIDE) sum[member][first + i] = part[member][i];
        }
    }
    FOR(member, GROUP) {
        float scale = 1 / sum_of(total[member]);
        FOR(i, SIZE) q[member * SIZE + i][lane] = FLOATS(sum[member])[i] * scale;
    }
}

/* Turns the embeddings in `x` into the last layer's output. Token t attends to the slots from slots[paths[t].start] on,
   the last of which is its own. `cache` is in fp32, as [depth][2][KEY_HEADS][room][SIZE].
   `scratch` holds the activations. */
void body(vec *x, const vec *cos, const vec *sin, const int64_t *slots, const Path *paths, const Layer *layers, vec *cache,
          vec *scratch, int64_t depth, int64_t room, int64_t rank, int64_t tokens, int64_t threads) {
    int64_t panels = (tokens + LANES - 1) / LANES;
    vec *normed = scratch, *q = normed + panels * WIDTH, *k = q + panels * QUERIES, *v = k + panels * SHARED;
    vec *gate = v + panels * SHARED, *up = gate + panels * INNER, *low = up + panels * INNER;
    PARALLEL FOR(number, depth) {
        Layer w = layers[number];
        vec *keys = cache + 2 * number * KEY_HEADS * room * SPAN, *values = keys + KEY_HEADS * room * SPAN;
        normalise_all(normed, x, w.norm, panels);
        project(q, normed, w.q, low, rank, 0, tokens, WIDTH, QUERIES);
        project(k, normed, w.k, low, rank, 0, tokens, WIDTH, SHARED);
        project(v, normed, w.v, low, rank, 0, tokens, WIDTH, SHARED);
        WAIT;
        DIVIDED FOR(n, panels * KEY_HEADS) {
            int64_t p = n / KEY_HEADS;
            FOR(member, GROUP) place(q + (n * GROUP + member) * SIZE, w.q_norm, cos + p * SIZE, sin + p * SIZE);
            place(k + n * SIZE, w.k_norm, cos + p * SIZE, sin + p * SIZE);
            FOR(lane, LEAST(tokens - p * LANES, LANES)) {
                Path path = paths[p * LANES + lane];
                int64_t at = (n % KEY_HEADS * room + slots[path.start + path.count - 1]) * SIZE;
                FOR(i, SIZE) FLOATS(keys)[at + i] = k[n * SIZE + i][lane], FLOATS(values)[at + i] = v[n * SIZE + i][lane];
            }
        }
        _Pragma("omp for schedule(dynamic)") FOR(n, KEY_HEADS * panels) { /* goes by head, so its keys stay cached */
            int64_t head = n / panels, p = panels - 1 - n % panels, at = head * room * SPAN;
            FOR(lane, LEAST(tokens - p * LANES, LANES)) {
                Path path = paths[p * LANES + lane];
                attend(q + (p * KEY_HEADS + head) * GROUP * SIZE, lane, keys + at, values + at, slots + path.start, path.count);
            }
        }
        if (BF16) DIVIDED FOR(p, panels) pack(q + p * QUERIES, QUERIES);
        project(x, q, w.o, low, rank, RESIDUAL, tokens, QUERIES, WIDTH);
        WAIT;
        normalise_all(normed, x, w.mlp_norm, panels);
        project(gate, normed, w.gate, low, rank, 0, tokens, WIDTH, INNER);
        project(up, normed, w.up, low, rank, 0, tokens, WIDTH, INNER);
        WAIT;
        DIVIDED BY(INNER, at, panels * INNER) {
            FOR(i, INNER) gate[at + i] *= sigmoid(gate[at + i]) * up[at + i];
            pack(gate + at, INNER);
        }
        project(x, gate, w.down, low, rank, RESIDUAL, tokens, INNER, WIDTH);
        WAIT;
    }
}

/* Writes logits as [tokens][VOCABULARY]. `scratch` has room for them as panels. */
void head(float *logits, vec *x, const real *norm, const real *w, vec *scratch, const float *scale, int64_t tokens,
          int64_t threads) {
    int64_t panels = (tokens + LANES - 1) / LANES;
    PARALLEL {
        normalise_all(x, x, norm, panels);
        linear(scratch, x, w, 0, 0, tokens, WIDTH, VOCABULARY);
        WAIT;
        DIVIDED BY(16, first, VOCABULARY)
            FOR(token, tokens) UNROLLED(i, 16)
                logits[token * VOCABULARY + first + i] = scratch[token / LANES * VOCABULARY + first + i][token % LANES] * *scale;
    }
}
