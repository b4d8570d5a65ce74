// The counter-based generator of the dropout mask, as defined in diffperf/reference/dropout.py.
#pragma once

#include "arguments/norms.h"
#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

class RandomWords {
public:
    static constexpr uint32_t kFactors = 0x243F6A88, kOffsets = 0x13198A2E, kKeys = 0x299F31D0;

    RandomWords(uint64_t seed, uint32_t stream)
        : first_key_(mix(mix(uint32_t(seed) ^ stream) ^ uint32_t(seed >> 32))), second_key_(mix(~first_key_)) {}

    uint32_t operator()(Index index) const { return mix(mix(uint32_t(index) ^ first_key_) ^ second_key_); }

private:
    static uint32_t mix(uint32_t word) {
        word = (word ^ word >> 16) * 0x21F0AAAD;
        word = (word ^ word >> 15) * 0x735A2D97;
        return word ^ word >> 15;
    }

    uint32_t first_key_, second_key_;
};

}  // namespace diffperf::DIFFPERF_TARGET
