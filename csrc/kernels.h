// The kernel table of one target: a CPU instruction set, or CUDA, which implements only LossKernels.
#pragma once

#include "arguments/attention.h"
#include "arguments/conv.h"
#include "arguments/losses.h"
#include "arguments/muon.h"
#include "arguments/norms.h"
#include "arguments/sets.h"

namespace diffperf {

// ABI revision. Increment it, with REVISION in interface.py, whenever a released signature changes: an older build
// would write out of bounds.
constexpr int kRevision = 4;

struct Kernels : LossKernels, SetKernels, NormKernels, ConvKernels, AttentionKernels, MuonKernels {};

}  // namespace diffperf
