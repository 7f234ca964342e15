// Rotary position embedding of [tokens, heads, channels], by frequencies or by a table of angles.
#include "heads.cuh"
#include "tokens.cuh"

constexpr int MAX_PAIRS = 256;
constexpr double TURNS_PER_RADIAN = 0.15915494309189535;

struct Rope {
    Heads input;
    // Laid out as the whole of the input, and perhaps the same memory. Only the selected heads are written.
    Array output;
    i64 token_count;
    // The selected heads of a token.
    i64 heads;
    i64 channels;
    // The first 2 * pairs channels of each head rotate, and the others are copied.
    i64 pairs;
    // Whether a pair's channels are neighbours. Otherwise they are `pairs` apart.
    bool is_interleaved;
    Tokens tokens;
    Documents documents;
    // An optional I32 for each token, in place of its index in the sequence.
    Array positions;
    // What the rotated channels are multiplied by.
    float magnitude;
    // Each pair's frequency, in whole turns per position. The backward pass is the same with these negated.
    double turns_per_position[MAX_PAIRS];

    // The rest is for rotate_by_table, whose F32 [table_rows, 2 * pairs] has an angle in radians for each channel.
    Array angle_table;
    i64 table_rows;
    // Whether to apply the transpose, in which a channel takes its partner's sine, negated.
    bool is_inverse;
    Fault fault;
};

// What four channels are multiplied by: each itself by the cosine, and its partner by the sine.
struct Factors {
    Quad sines, cosines;

    DEVICE void set(int i, double turns, float magnitude) {
        // Whole turns are dropped in f64, so far positions are as accurate as near ones.
        sincospif(2 * float(turns - rint(turns)), &sines.at[i], &cosines.at[i]);
        sines.at[i] *= magnitude;
        cosines.at[i] *= magnitude;
    }

    // For the `count` angles from `index` of the table on.
    DEVICE static Factors from_table(const Rope& params, i64 index, int count) {
        const Quad angles = params.angle_table.load(index, count);
        Factors factors;
        UNROLLED_FOR(i, 4) factors.set(i, angles.at[i] * TURNS_PER_RADIAN, params.magnitude);
        return factors;
    }
};

// A thread takes the same quad of every head of a token: four channels with their partners, or four that are copied.
template <bool HAS_TABLE>
DEVICE void rotate_quads(const Rope& params) {
    const int pair_shift = params.is_interleaved ? 1 : 0;
    // Without interleaving, the second channel of each pair belongs to the thread that has the first.
    const i64 leading_channels = params.is_interleaved ? 2 * params.pairs : params.pairs;
    const i64 rotating_quads = (leading_channels + 3) / 4;
    const i64 quads_per_token = rotating_quads + (params.channels - 2 * params.pairs + 3) / 4;
    ROLLED for (i64 index = thread_in_grid(); index < params.token_count * quads_per_token;
                index += threads_in_grid()) {
        const i64 token = index / quads_per_token;
        const i64 quad = index % quads_per_token;
        const bool is_rotating = quad < rotating_quads;
        const i64 channel = is_rotating ? 4 * quad : 2 * params.pairs + 4 * (quad - rotating_quads);
        const int count = count_within((is_rotating ? leading_channels : params.channels) - channel, 4);
        const int partner_count = is_rotating && !params.is_interleaved ? count : 0;

        i64 position = params.positions ? params.positions.as<int>()[token] : params.tokens.position(token);
        if (i64 started = params.documents.count_started(position))
            position -= params.documents.offsets.as<int>()[started - 1];
        Factors own, partners;
        if constexpr (HAS_TABLE) {
            const bool has_row = 0 <= position && position < params.table_rows;
            if (!has_row) params.fault.raise(Fault::INDEX, position, token, params.table_rows);
            const i64 first_angle = position * 2 * params.pairs + channel;
            own = Factors::from_table(params, first_angle, has_row && is_rotating ? count : 0);
            partners = Factors::from_table(params, first_angle + params.pairs, has_row ? partner_count : 0);
            if (params.is_inverse) {
                const Quad sines = own.sines;
                UNROLLED_FOR(i, 4) {
                    own.sines.at[i] = -(params.is_interleaved ? sines.at[i ^ 1] : partners.sines.at[i]);
                    partners.sines.at[i] = -sines.at[i];
                }
            }
        } else {
            UNROLLED_FOR(i, 4) {
                const double turns =
                    is_rotating && i < count ? params.turns_per_position[(channel + i) >> pair_shift] * position : 0;
                own.set(i, turns, params.magnitude);
            }
            partners = own;
        }

        const Heads& input = params.input;
        i64 block_start = token * input.token_stride + input.first_column + channel;
        ROLLED for (i64 head = 0, head_in_block = 0; head < params.heads; ++head, ++head_in_block) {
            if (head_in_block == input.heads_per_block) {
                head_in_block = 0;
                block_start += input.block_stride;
            }
            const i64 offset = block_start + head_in_block * input.head_stride;
            Quad x = input.values.load(offset, count);
            Quad y = input.values.load(offset + params.pairs, partner_count);
            if (params.is_interleaved) y = {{x.at[1], -x.at[0], x.at[3], -x.at[2]}};
            Quad rotated_x, rotated_y;
            UNROLLED_FOR(i, 4) {
                rotated_x.at[i] = is_rotating ? x.at[i] * own.cosines.at[i] - y.at[i] * own.sines.at[i] : x.at[i];
                rotated_y.at[i] = y.at[i] * partners.cosines.at[i] + x.at[i] * partners.sines.at[i];
            }
            params.output.store(offset, count, rotated_x);
            params.output.store(offset + params.pairs, partner_count, rotated_y);
        }
    }
}

KERNEL(256, rotate, Rope) { rotate_quads<false>(params); }
KERNEL(256, rotate_by_table, Rope) { rotate_quads<true>(params); }
