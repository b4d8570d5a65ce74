// A 1×1 convolution of images that satisfy `is_matrix`, as a matrix product without packing.
#pragma once

#include "cpu/conv_filters.h"

namespace diffperf::DIFFPERF_TARGET {

class PixelBlocks {
public:
    static constexpr Index kPixels = 2 * kMaxRows;

    PixelBlocks(const ConvArgs& args, const Filters<Pointwise>& filters) : args_(args), filters_(filters) {}

    static Index count_pixels(const ConvArgs& args) { return args.y.batch * args.y.height * args.y.width; }

    void run(Index block) {
        const ImageView& y = args_.y;
        const Index first = block * kPixels, rows = min_index(kPixels, count_pixels(args_) - first);
        plan_prefetches(first + rows);
        float* const out = y.data + first * y.column_stride;
        for (Index row = 0; args_.bias && row < rows; ++row) {
            for (Index k = 0; k < y.channels; k += kLanes<float>)
                store(out + row * y.column_stride + k, args_.scale * load(args_.bias + k));
        }
        for (Index k = 0; k < y.channels; k += kPanel) {
            for (Index c = 0, depth; c < args_.weight.channels; c += depth) {
                const ImageView& x = c < args_.x.channels ? args_.x : args_.skip;
                const Index own = c < args_.x.channels ? c : c - args_.x.channels;
                const float* const in = x.data + first * x.column_stride + own;
                depth = min_index(kDepth, x.channels - own);
                Product<kRuntimeStride, 1> product{in,     filters_.at(0, k, c), out + k, depth,
                                                   kPanel, args_.bias || c > 0};
                product.a_stride = x.column_stride, product.c_stride = y.column_stride;
                product.run(int(rows), y.channels - k, prefetcher_);
            }
        }
    }

private:
    static constexpr Index kDepth = 256;  // inputs in one float32 sum

    void plan_prefetches(Index first) {
        const Index rows = min_index(kPixels, count_pixels(args_) - first);
        prefetcher_.clear();
        for (const ImageView* image : {&args_.x, &args_.skip, &args_.y}) {
            if (image->data && rows)
                prefetcher_.add(image->data + first * image->column_stride, rows * image->column_stride);
        }
        prefetcher_.set_prefetch_count(kPixels / kMaxRows * ceil_div(args_.y.channels, kPanel) * args_.weight.channels /
                                       kStepsPerPrefetch);
    }

    const ConvArgs& args_;
    const Filters<Pointwise>& filters_;
    Prefetcher prefetcher_;
};

}  // namespace diffperf::DIFFPERF_TARGET
