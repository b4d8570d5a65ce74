#include "kernels.h"

namespace diffperf::DIFFPERF_TARGET {

// Constant-initialised, so that no code of this instruction set runs before the CPU features are checked.
extern const Kernels kernels;
constexpr Kernels kernels{kLossKernels, kSetKernels, kNormKernels, kConvKernels, kAttentionKernels, kMuonKernels};

}  // namespace diffperf::DIFFPERF_TARGET
