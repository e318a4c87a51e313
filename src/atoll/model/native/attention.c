/* This is the learner's attention over a tree, and its gradient. As in FlashAttention, scores never leave the cache.

Tensors are [tokens][heads][SIZE]. Token i sees token j when j <= i < ends[j]. A bundle is BUNDLE consecutive queries of
the heads that share one key head. It is compared only with the keys that one of its queries sees, a block at a time. */

#include "vectors.h"

enum { BUNDLE = TILE * LANES };
typedef vec Rows[BUNDLE][SPAN];
typedef vec Columns[SIZE][TILE];
typedef vec Scores[KEYS][TILE];
/* A Walk is the state of one bundle as it goes through its blocks of keys. */
typedef struct {
    vec keys[KEYS][SPAN], values[KEYS][SPAN];
    bits tokens[TILE];                 /* the token of each query */
    int64_t at[BUNDLE], queries;       /* each query's offset, and their number; padding repeats the last query */
    int64_t index[KEYS], found, count; /* the block's tokens, their number, and that rounded up to whole tiles */
    int64_t head, next;
} Walk;

/* out[n] += the sum over i < depth of a[n * across + i * along] * b[i]. A row of out or of b is `width` vectors. */
INLINE void product(vec *out, const float *a, int across, int along, const vec *b, int count, int depth, int width) {
    const int columns = width % TILE ? 2 : TILE;
    BY(columns, first, width) BY(ROWS, n, count) {
        vec sum[ROWS][TILE];
        UNROLLED(row, ROWS) UNROLLED(c, columns) sum[row][c] = out[(n + row) * width + first + c];
        FOR(i, depth) {
            vec right[TILE];
            UNROLLED(c, columns) right[c] = in_register(b[i * width + first + c]);
            UNROLLED(row, ROWS) UNROLLED(c, columns) sum[row][c] += a[(n + row) * across + i * along] * right[c];
        }
        UNROLLED(row, ROWS) UNROLLED(c, columns) out[(n + row) * width + first + c] = sum[row][c];
    }
}

static void begin(Walk *walk, int64_t head, int64_t bundle, int64_t tokens) {
    walk->head = head, walk->next = 0, walk->queries = LEAST(BUNDLE, tokens * GROUP - bundle * BUNDLE);
    FOR(n, BUNDLE) {
        int64_t query = bundle * BUNDLE + LEAST(n, walk->queries - 1);
        walk->tokens[n / LANES][n % LANES] = query / GROUP;
        walk->at[n] = query / GROUP * QUERIES + (head * GROUP + query % GROUP) * SIZE;
    }
}

/* Loads the next block of keys and values. Returns 0 if there is none. */
static int advance(Walk *walk, const real *keys, const real *values, const int64_t *ends) {
    int64_t first = walk->tokens[0][0], last = walk->tokens[TILE - 1][LANES - 1], found = 0;
    for (; walk->next <= last && found < KEYS; walk->next++)
        if (ends[walk->next] > first) walk->index[found++] = walk->next;
    walk->found = found, walk->count = (found + ROWS - 1) / ROWS * ROWS;
    FOR(n, walk->count) FOR(i, SPAN) {
        int64_t at = walk->index[LEAST(n, found - 1)] * SHARED + walk->head * SIZE + i * LANES;
        walk->keys[n][i] = load(keys + at), walk->values[n][i] = load(values + at);
    }
    return found;
}

static void take(Rows rows, Columns columns, const Walk *walk, const real *from, float scale) {
    FOR(n, BUNDLE) FOR(i, SPAN) rows[n][i] = n < walk->queries ? load(from + walk->at[n] + i * LANES) * scale : all(0);
    FOR(i, SIZE) FOR(n, BUNDLE) FLOATS(columns[i])[n] = FLOATS(rows[n])[i];
}

static void dots(Scores out, const vec *block, Columns columns, int64_t count) {
    FOR(n, count) FOR(t, TILE) out[n][t] = all(0);
    product(*out, FLOATS(block), SIZE, 1, *columns, count, SIZE, TILE);
}

static void score(Scores out, const Walk *walk, Columns queries, const int64_t *ends) {
    dots(out, *walk->keys, queries, walk->count);
    FOR(n, walk->found) FOR(t, TILE) {
        int32_t key = walk->index[n], end = ends[key];
        out[n][t] = choose((walk->tokens[t] >= key) & (walk->tokens[t] < end), out[n][t], all(-INFINITY));
    }
}

/* Adds a weighted sum of the block's rows to each query's row of `out`. */
static void to_queries(Rows out, Scores weights, const vec *block, int64_t found) {
    product(*out, FLOATS(weights), 1, BUNDLE, block, BUNDLE, found, SPAN);
}

/* Adds a weighted sum of the queries' rows to each key's row of `out`. */
static void to_keys(float *out, Scores weights, Rows rows, const Walk *walk) {
    ALIGNED vec sums[KEYS][SPAN] = {0};
    product(*sums, FLOATS(weights), BUNDLE, 1, *rows, walk->count, BUNDLE, SPAN);
    FOR(n, walk->found) FOR(i, SPAN) ((vec *)(out + walk->index[n] * SHARED + walk->head * SIZE))[i] += sums[n][i];
}

/* `logs` keeps the log of each softmax's denominator, as [KEY_HEADS][bundles][TILE]. */
void attention(real *out, vec *logs, const real *queries, const real *keys, const real *values, const int64_t *ends,
               int64_t tokens, int64_t threads) {
    int64_t bundles = (tokens * GROUP + BUNDLE - 1) / BUNDLE;
    PARALLEL _Pragma("omp for schedule(dynamic)") FOR(item, KEY_HEADS * bundles) {
        ALIGNED Walk walk;
        ALIGNED Rows rows, sums = {0};
        ALIGNED Columns q;
        ALIGNED Scores p;
        ALIGNED vec highest[TILE], total[TILE] = {0}, rescale[TILE];
        begin(&walk, item / bundles, item % bundles, tokens), take(rows, q, &walk, queries, SCALE);
        FOR(t, TILE) highest[t] = all(-1e30f);
        while (advance(&walk, keys, values, ends)) {
            score(p, &walk, q, ends);
            FOR(t, TILE) {
                vec top = highest[t], sum = {0};
                FOR(n, walk.found) top = larger(p[n][t], top);
                FOR(n, walk.found) sum += p[n][t] = exponential(p[n][t] - top);
                rescale[t] = exponential(highest[t] - top), highest[t] = top, total[t] = total[t] * rescale[t] + sum;
            }
            FOR(n, BUNDLE) FOR(i, SPAN) sums[n][i] *= FLOATS(rescale)[n];
            to_queries(sums, p, *walk.values, walk.found);
        }
        FOR(n, walk.queries) FOR(i, SPAN) store(out + walk.at[n] + i * LANES, sums[n][i] * (1 / FLOATS(total)[n]));
        FOR(n, BUNDLE) FLOATS(logs + item * TILE)[n] = FLOATS(highest)[n] + logf(FLOATS(total)[n]);
    }
}

/* A head's bundles are divided into `parts`, each with its own zeroed `d_keys` and `d_values` for the caller to add up.
   So no two threads write to one place, and the sums come in a fixed order. */
void attention_back(real *d_queries, float *d_keys, float *d_values, const real *d_out, const real *out, const vec *logs,
                    const real *queries, const real *keys, const real *values, const int64_t *ends, int64_t tokens,
                    int64_t parts, int64_t threads) {
    int64_t bundles = (tokens * GROUP + BUNDLE - 1) / BUNDLE;
    PARALLEL DIVIDED FOR(item, KEY_HEADS * parts) for (int64_t bundle = item % parts; bundle < bundles; bundle += parts) {
        ALIGNED Walk walk;
        ALIGNED Rows q_rows, d_rows, d_q = {0};
        ALIGNED Columns q, d;
        ALIGNED Scores p, d_p;
        ALIGNED vec mean[TILE];
        int64_t head = item / parts, own = item % parts * tokens * SHARED, mode = _mm_getcsr();
        _mm_setcsr(mode | _MM_FLUSH_ZERO_ON); /* tiny gradients times tiny weights would be slow denormal numbers */
        begin(&walk, head, bundle, tokens), take(q_rows, q, &walk, queries, SCALE), take(d_rows, d, &walk, d_out, 1);
        FOR(n, BUNDLE) {
            vec sum = {0};
            FOR(i, SPAN) sum += d_rows[n][i] * load(out + walk.at[n] + i * LANES);
            FLOATS(mean)[n] = sum_of(sum);
        }
        while (advance(&walk, keys, values, ends)) {
            score(p, &walk, q, ends), dots(d_p, *walk.values, d, walk.count);
            FOR(n, walk.found) FOR(t, TILE) {
                p[n][t] = exponential(p[n][t] - logs[(head * bundles + bundle) * TILE + t]);
                d_p[n][t] = p[n][t] * (d_p[n][t] - mean[t]);
            }
            to_queries(d_q, d_p, *walk.keys, walk.found);
            to_keys(d_keys + own, d_p, q_rows, &walk), to_keys(d_values + own, p, d_rows, &walk);
        }
        FOR(n, walk.queries) FOR(i, SPAN) store(d_queries + walk.at[n] + i * LANES, d_q[n][i] * (float)SCALE);
        _mm_setcsr(mode);
    }
}
