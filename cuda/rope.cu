#include "tokens.cuh"

constexpr int MOST_PAIRS = 256;

struct Rope {
    Array input, output;
    i64 token_count, heads, channels, pairs, interleaved;
    Tokens tokens;
    Documents documents;
    Array positions;
    // Whole turns per position.
    double rates[MOST_PAIRS];
};

// A thread takes the same channels of every head of a token: four with their partners, or four that do not turn.
KERNEL(256, rotate, Rope) {
    const i64 leading = a.interleaved ? 2 * a.pairs : a.pairs, turning = (leading + 3) / 4;
    const i64 slots = turning + (a.channels - 2 * a.pairs + 3) / 4;
    ROLLED for (i64 index = thread_in_grid(); index < a.token_count * slots; index += threads_in_grid()) {
        const i64 token = index / slots, slot = index % slots;
        const bool turns = slot < turning;
        const i64 channel = turns ? 4 * slot : 2 * a.pairs + 4 * (slot - turning);
        const int count = clamped((turns ? leading : a.channels) - channel, 4),
                  apart = turns && !a.interleaved ? count : 0;
        i64 position = a.positions ? a.positions.as<int>()[token] : a.tokens.position(token);
        if (i64 started = a.documents.started(position)) position -= a.documents.offsets.as<int>()[started - 1];
        Quad sines, cosines;
        EACH(i, 4) {
            double angle = turns && i < count ? a.rates[(channel + i) >> a.interleaved] * position : 0;
            sincospif(2 * float(angle - rint(angle)), &sines.at[i], &cosines.at[i]);
        }
        ROLLED for (i64 head = 0, at = token * a.heads * a.channels + channel; head < a.heads;
                    ++head, at += a.channels) {
            Quad x = a.input.load(at, count), y = a.input.load(at + a.pairs, apart), first, second;
            if (a.interleaved) y = {{x.at[1], -x.at[0], x.at[3], -x.at[2]}};
            EACH(i, 4) {
                first.at[i] = turns ? x.at[i] * cosines.at[i] - y.at[i] * sines.at[i] : x.at[i];
                second.at[i] = y.at[i] * cosines.at[i] + x.at[i] * sines.at[i];
            }
            a.output.store(at, count, first);
            a.output.store(at + a.pairs, apart, second);
        }
    }
}
