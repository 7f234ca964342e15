// What both passes of the sm_90a attention share. A block owns 128 tokens of one head, and the other side streams past.
#pragma once
#include "attention.cuh"
#include "fp8.cuh"
#include "hopper.cuh"
#include "reductions.cuh"

constexpr int OWNED = 128, BOX = 64;

struct HopperAttention {
    TensorMap query, key, value, gradient;
    Attention problem;
    // If so, a map's row is a position of all samples. Otherwise each sample has a plane.
    i64 is_sequence_first;
};

// ROWS tokens of one head, as a panel for each 64 channels.
template <int ROWS, int WIDTH>
struct Tile {
    static constexpr int PANEL_BYTES = ROWS * ROW_BYTES, BYTES = WIDTH / BOX * PANEL_BYTES;
    u32 address;

    // For a sum over the channels, from this row on.
    DEVICE Operand<false> by_rows(int first = 0) const { return {address + first * ROW_BYTES, PANEL_BYTES}; }
    // For a sum over the tokens.
    DEVICE Operand<true> by_depth() const { return {address, PANEL_BYTES}; }
};

// A tensor of the streamed side.
struct Source {
    const TensorMap& map;
    const Array& array;
};

// A block's tokens, and which of the other side's they meet.
template <bool OWNS_KEYS, int STREAMED>
struct Block {
    const HopperAttention& all;
    const Attention& a = all.problem;
    const u32 heads = (OWNS_KEYS ? a.keys : a.queries).heads, per_group = u32(a.queries.heads) / u32(a.keys.heads);
    const u32 blocks = (u32((OWNS_KEYS ? a.keys : a.queries).length) + OWNED - 1) / OWNED;
    const int own_head = blockIdx.x / blocks % heads, sample = blockIdx.x / blocks / heads;
    // Under a causal mask the first keys and the last queries have the most to do, so they start first.
    const int first = (OWNS_KEYS ? blockIdx.x % blocks : blocks - 1 - blockIdx.x % blocks) * OWNED;
    const Run queries{a.queries, sample, a.samples, a.fault}, keys{a.keys, sample, a.samples, a.fault};
    const int own_length = OWNS_KEYS ? keys.length : queries.length,
              other_length = OWNS_KEYS ? queries.length : keys.length;
    // A token sees the other side's from `position + least` to `position + most`.
    const int diagonal = (a.bottom_right ? keys.length - queries.length : 0) * (OWNS_KEYS ? -1 : 1);
    const int least = diagonal - int(OWNS_KEYS ? a.ahead : a.behind),
              most = diagonal + int(OWNS_KEYS ? a.behind : a.ahead);
    const int begin = max(0, first + least) / STREAMED * STREAMED, end = min(other_length, first + OWNED + most);

    template <int ROWS, int WIDTH>
    DEVICE void load(Tile<ROWS, WIDTH> to, const TensorMap& map, bool of_keys, int head, int position,
                     Barrier barrier) const {
        const Side& side = of_keys ? a.keys : a.queries;
        const int column = ((all.is_sequence_first ? sample * int(side.heads) : 0) + head) * WIDTH;
        const int row = position + (side.offsets ? int((of_keys ? keys : queries).first) : 0);
        const int plane = all.is_sequence_first || side.offsets ? 0 : sample;
        EACH(panel, WIDTH / BOX)
            EACH(box, ROWS / BOX)
                load_box(to.address + panel * to.PANEL_BYTES + box * BOX * ROW_BYTES, map, barrier,
                         column + panel * BOX, row + box * BOX, plane);
    }

    // Starts copying the tokens from `start` on that belong to this document, and zeros after them.
    template <int WIDTH>
    DEVICE void copy_with_zeros(Tile<STREAMED, WIDTH> to, const Array& array, int head, int start) const {
        constexpr int CHUNKS = WIDTH / 8;
        const int lane = threadIdx.x % 32, chunk = lane % CHUNKS;
        const i64 token_bytes = 2 * WIDTH * (OWNS_KEYS ? a.queries : a.keys).heads;
        const u8* from =
            array.as<u8>() + ((OWNS_KEYS ? queries : keys).first + start) * token_bytes + 2 * WIDTH * head + 16 * chunk;
        ROLLED for (int row = lane / CHUNKS; row < STREAMED; row += 32 / CHUNKS) {
            const bool is_inside = start + row < other_length;
            copy_aligned_chunk(to.address + chunk / 8 * to.PANEL_BYTES + row * ROW_BYTES + 16 * (chunk % 8 ^ row % 8),
                               from + (is_inside ? row * token_bytes : 0), is_inside ? 16 : 0);
        }
    }

    // Fills the ring's next stage, which starts at `to`, with a tile of each source. The whole warp must call it.
    //
    // TMA would fill up a packed document's last tile with the next one's tokens. Those get no weight, but zero times
    // NaN is NaN, so that tile is copied by hand.
    template <int WIDTH, int COUNT>
    DEVICE void stream(const Ring& ring, Tile<STREAMED, WIDTH> to, const Source (&sources)[COUNT], int head,
                       int start) const {
        auto tile = [&](int index) { return Tile<STREAMED, WIDTH>{to.address + index * to.BYTES}; };
        ring.wait_until_free();
        if (a.queries.offsets && start + STREAMED > other_length) {
            EACH(index, COUNT) copy_with_zeros(tile(index), sources[index].array, head, start);
            commit_copies();
            wait_for_copies<0>();
            fence_for_tma();
            ring.full().arrive_for_warp();
            return;
        }
        // Unchecked: a lane that fell a whole round behind the first would wait for a phase that has passed. The
        // interpreter keeps a warp's lanes in step.
        __syncwarp();
        if (threadIdx.x == 0) {
            ring.full().arrive_expecting(COUNT * to.BYTES);
            EACH(index, COUNT) load(tile(index), sources[index].map, !OWNS_KEYS, head, start, ring.full());
        }
    }

    // How far `scores[i]` is from this thread's first along the streamed side.
    DEVICE static constexpr int offset(int i) { return i / 4 * 8 + i % 2; }

    // Applies ALiBi to products that are not scaled yet, and makes the hidden ones minus infinity.
    DEVICE void hide(float (&scores)[STREAMED / 2], int warp, int head, int start) const {
        const int lane = threadIdx.x % 32, top = first + 16 * warp, row = top + lane / 4, column = start + lane % 4 * 2;
        if (a.slopes) {
            const float slope = a.slopes.as<float>()[head] * reciprocal(a.scale), distance = column - row - diagonal;
            EACH(i, STREAMED / 2) scores[i] = fmaf(-slope, fabsf(distance + (offset(i) - i / 2 % 2 * 8)), scores[i]);
        }
        if (start < top + 15 + least || start + STREAMED > min(other_length, top + most + 1) || top + 16 > own_length)
            EACH(h, 2) {
                const int own = row + 8 * h, low = own + least - column;
                const int high = own < own_length ? min(other_length - 1, own + most) - column : -1;
                EACH(i, STREAMED / 2)
                    if (i / 2 % 2 == h && (offset(i) < low || offset(i) > high)) scores[i] = -infinity();
            }
        if (!a.masks[0].values) return;
        u64 masked = 0;
        ROLLED for (int i = 0; i < STREAMED / 2; ++i) {
            const int own = row + i / 2 % 2 * 8, other = column + offset(i);
            if (own < own_length && other < other_length)
                masked |= u64(a.is_masked(sample, head, OWNS_KEYS ? other : own, OWNS_KEYS ? own : other)) << i;
        }
        EACH(i, STREAMED / 2)
            if (masked >> i & 1) scores[i] = -infinity();
    }

    // A bit for each of this thread's scores. A counter decides eight keys, so the lanes share out the counters.
    DEVICE u64 dropped(int warp, int head, int start) const {
        const u32 lane = threadIdx.x % 32, row = first + 16 * warp, step = a.draw.read_step();
        const u32 stream = (a.first_sample + sample) * a.all_heads + a.first_head + head;
        u64 bytes = 0, bits = 0;
        ROLLED for (u32 i = 0; i < STREAMED / 16; ++i) {
            const u32 query = OWNS_KEYS ? start + 2 * lane + i % 2 : row + lane / 4 + i % 2 * 8;
            const uint4 words =
                a.draw.words(query, OWNS_KEYS ? row / 8 + i / 2 : start / 8 + i / 2 * 4 + lane % 4, stream, step);
            u32 byte = 0;
            EACH(key, 8) byte |= u32(Draw::decision(words, key) < u32(a.dropout.threshold)) << key;
            bytes |= u64(byte) << 8 * i;
        }
        if constexpr (OWNS_KEYS) {
            EACH(j, 8) {
                const u32 theirs = __shfl_sync(ALL_LANES, u32(bytes), 4 * j + lane % 4) >> lane / 4 & 0x01010101;
                // The product moves bit 8n to bit 24 + n.
                bits |= u64(theirs * 0x01020408 >> 24 & 15) << 4 * j;
            }
        } else {
            EACH(holder, 4) {
                const u64 theirs = __shfl_sync(ALL_LANES, bytes, (lane & ~3) + holder) >> lane % 4 * 2;
                EACH(i, STREAMED / 16) bits |= (theirs >> 8 * i & 3) << (16 * (i / 2) + 4 * holder + i % 2 * 2);
            }
        }
        return bits;
    }

    // Stores a warp's rows in whole chunks, by way of its own rows of a tile that it no longer needs.
    template <Type TYPE, int WIDTH>
    DEVICE void store(Array to, float (&values)[WIDTH / 2], const float (&factors)[2], Tile<OWNED, WIDTH> via,
                      int warp) const {
        const u32 lane = threadIdx.x % 32, rows = via.address + 16 * warp * ROW_BYTES;
        EACH(i, WIDTH / 2) values[i] *= factors[i / 2 % 2];
        EACH(panel, WIDTH / BOX) store_narrowed(rows + panel * via.PANEL_BYTES, values + 32 * panel, TYPE);
        __syncwarp();
        ROLLED for (int row = lane / 8; row < min(16, own_length - first - 16 * warp); row += 4) {
            const i64 line = (OWNS_KEYS ? keys : queries).token(first + 16 * warp + row) * heads + own_head;
            EACH(panel, WIDTH / BOX) {
                uint4 chunk;
                asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                             : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                             : "r"(rows + panel * via.PANEL_BYTES + row * ROW_BYTES + 16 * (lane % 8 ^ row % 8))
                             : "memory");
                __stwb(reinterpret_cast<uint4*>(to.as<u16>() + line * WIDTH + panel * BOX) + lane % 8, chunk);
            }
        }
    }
};

// Starts and commits `scores = left · rightᵀ`, over the channels.
template <Type TYPE, int WIDTH, int STREAMED>
DEVICE void start_scores(float (&scores)[STREAMED / 2], Tile<OWNED, WIDTH> left, Tile<STREAMED, WIDTH> right,
                         int warp) {
    EACH(step, WIDTH / 16)
        start_product<TYPE, TYPE>(scores, left.by_rows(warp / 4 * 64), right.by_rows(), step, step > 0);
    commit_products();
}

#define EACH_HEAD(PASS) \
    PASS(bfloat16_64, BF16, 64) PASS(bfloat16_128, BF16, 128) PASS(float16_64, F16, 64) PASS(float16_128, F16, 128)
