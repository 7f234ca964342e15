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

// A thread takes one pair of every head of a token, or one channel that does not turn.
KERNEL(256, rotate, Rope) {
    i64 slots = a.channels - a.pairs;
    ROLLED for (i64 index = thread_in_grid(); index < a.token_count * slots; index += threads_in_grid()) {
        i64 token = index / slots, slot = index % slots, start = token * a.heads * a.channels;
        if (slot >= a.pairs) {
            ROLLED for (i64 head = 0, at = start + a.pairs + slot; head < a.heads; ++head, at += a.channels)
                a.output.set(at, a.input.get(at));
            continue;
        }
        i64 position = a.positions ? a.positions.as<int>()[token] : a.tokens.position(token);
        if (i64 started = a.documents.started(position)) position -= a.documents.offsets.as<int>()[started - 1];
        double turns = a.rates[slot] * position;
        float sine, cosine;
        sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
        i64 at = start + (a.interleaved ? 2 * slot : slot), apart = a.interleaved ? 1 : a.pairs;
        ROLLED for (i64 head = 0; head < a.heads; ++head, at += a.channels) {
            float x = a.input.get(at), y = a.input.get(at + apart);
            a.output.set(at, x * cosine - y * sine);
            a.output.set(at + apart, y * cosine + x * sine);
        }
    }
}
