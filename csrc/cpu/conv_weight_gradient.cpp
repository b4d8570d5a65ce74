// The gradients of a convolution's weight and bias: products of the transformed x and grad_y, summed over the tiles and
// inverse-transformed. The split of the tiles into chunks depends only on shapes, so the result is bitwise independent
// of the thread count. The split across channels depends on it, but reorders no sum.
#include <algorithm>
#include <optional>

#include "arguments/conv.h"
#include "cpu/conv_tiles.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Each chunk's gradient as [chunk][vector of outputs][tap × input, then the bias][output].
class ChunkSums {
public:
    ChunkSums(const ConvArgs& args, Index chunks)
        : args_(args),
          chunks_(chunks),
          rows_(args.weight.height * args.weight.width * args.x.channels + 1),
          chunk_stride_(pad_to_lanes(args.y.channels) * rows_),
          values_(chunks * chunk_stride_) {}

    float* weight(Index chunk, Index output, Index tap, Index input) const {
        return values_ + chunk * chunk_stride_ + output * rows_ + (tap * args_.x.channels + input) * kLanes<float>;
    }
    float* bias(Index chunk, Index output) const { return weight(chunk, output, 0, rows_ - 1); }

    void write_totals() const {
        const ImageView& to = args_.weight;
        parallel_for_ranges(ceil_div(to.batch, kLanes<float>), chunks_ * chunk_stride_, [&](Index begin, Index end) {
            for (Index k = begin * kLanes<float>; k < end * kLanes<float>; k += kLanes<float>) {
                const Index lanes = min_index(kLanes<float>, to.batch - k);
                float* const totals = weight(0, k, 0, 0);
                for (Index row = 0; row < (args_.bias ? rows_ : rows_ - 1); ++row) {
                    float* const first = totals + row * kLanes<float>;
                    Floats total = load(first);
                    for (Index chunk = 1; chunk < chunks_; ++chunk) total += load(first + chunk * chunk_stride_);
                    store(first, args_.scale * total);
                }
                repack_weight<false>(to, k, lanes, 0, to.channels, totals, to.channels * kLanes<float>, kLanes<float>);
                if (args_.bias) store_partial(args_.bias + k, load(bias(0, k)), lanes);
            }
        });
    }

private:
    const ConvArgs& args_;
    const Index chunks_, rows_, chunk_stride_;
    Buffer<float> values_;
};

// Sums one chunk at a time, for at most `inputs` × `outputs` channels.
template <class Scheme>
class Worker {
public:
    Worker(const ConvArgs& args, Index inputs, Index outputs, Index max_tiles, NormalisedInput* norm)
        : args_(args),
          norm_(norm),
          max_tiles_(max_tiles),
          tiling_(args.y, Scheme::kTile),
          inputs_(inputs),
          outputs_(outputs),
          point_stride_(pad_stride(inputs * outputs)),
          x_(kSlots, max_tiles, inputs),
          y_(kSlots, max_tiles, outputs),
          sums_(kFilterSlots * point_stride_) {}

    void run(Index chunk, Index begin, Index end, Index first_input, Index first_output, const ChunkSums& out) {
        const ImageView x = args_.x.slice_channels(first_input, min_index(inputs_, args_.x.channels - first_input));
        const ImageView y = args_.y.slice_channels(first_output, min_index(outputs_, args_.y.channels - first_output));
        const bool sums_bias = first_input == 0 && args_.bias;
        std::vector<double> bias(sums_bias ? pad_to_lanes(y.channels) : 0);
        if (Scheme::kTaps == 1 && is_matrix(args_.x) && is_matrix(args_.y)) {
            const Index pixels = y.batch * y.height * y.width;
            sum_pixels(x, y, pixels * begin / tiling_.count, pixels * end / tiling_.count, bias);
        } else {
            sum_tiles(x, y, first_input, begin, end, bias);
        }
        for (Index k = 0; k < y.channels; k += kLanes<float>) {
            for (Index c = 0; c < x.channels; ++c) {
                const float* const from = get_sums(0, k, c);
                transform<Scheme::kFilterPoints, Scheme::kTaps, Scheme::filter_transposed>(
                    [&](int point) { return load(from + point * point_stride_); },
                    [&](int tap, Floats value) {
                        store(out.weight(chunk, first_output + k, tap, first_input + c), value);
                    });
            }
            if (sums_bias) std::copy_n(&bias[k], kLanes<float>, out.bias(chunk, first_output + k));
        }
    }

private:
    static constexpr int kSlots = Scheme::kPoints * Scheme::kPoints;
    static constexpr int kFilterSlots = Scheme::kFilterPoints * Scheme::kFilterPoints;

    // [pair of points][panel of outputs][input][output]
    float* get_sums(int slot, Index output, Index input) const {
        return sums_ + slot % kFilterSlots * point_stride_ + (output / kPanel * inputs_ + input) * kPanel +
               output % kPanel;
    }

    void sum_tiles(const ImageView& x, const ImageView& y, Index first_input, Index begin, Index end,
                   std::vector<double>& bias) {
        Window<Scheme::kPatch, Scheme::kHalo> patch(x, false, norm_, args_.first_channel + first_input);
        Window<Scheme::kTile> grad_tile(y);
        for_each_even_range(begin, end, max_tiles_, [&](Index first, Index tiles) {
            tiling_.for_each_tile(first, tiles, [&](Index index, const Tile& tile) {
                patch.read(tile), grad_tile.read(tile);
                x_.fill<Scheme::kPoints, Scheme::input>(index, 0, patch);
                y_.fill<Scheme::kPoints, Scheme::output_transposed>(index, 0, grad_tile);
                add_pixels(Scheme::kTile * Scheme::kTile, [&](int pixel) { return grad_tile[pixel]; }, bias);
            });
            pixels_.clear();
            prefetch_tiles(pixels_, x, tiling_, patch.kStep, Scheme::kHalo, first + tiles,
                           min_index(first + 2 * tiles, end));
            prefetch_tiles(pixels_, y, tiling_, Scheme::kTile, 0, first + tiles, min_index(first + 2 * tiles, end));
            multiply(tiles, x.channels, y.channels, first > begin);
        });
    }

    // For a 1×1 weight, multiplies the matrices without packing.
    void sum_pixels(const ImageView& x, const ImageView& y, Index begin, Index end, std::vector<double>& bias) {
        for_each_even_range(begin, end, 64, [&](Index first, Index count) {
            const float* const inputs = x.data + first * x.column_stride;
            const float* const grads = y.data + first * y.column_stride;
            const Index ahead = min_index(count, end - first - count);
            pixels_.clear();
            pixels_.add(inputs + count * x.column_stride, ahead * x.column_stride);
            pixels_.add(grads + count * y.column_stride, ahead * y.column_stride);
            pixels_.set_prefetch_count(count_prefetches(count, x.channels, y.channels));
            for (Index k = 0; k < y.channels; k += kPanel) {
                const Index run_stride = kPanel * x.column_stride;
                Product<1, kRuntimeStride> product{inputs, grads + k,  get_sums(0, k, 0),
                                                   count,  run_stride, first > begin};
                product.a_stride = x.column_stride, product.b_stride = y.column_stride;
                product.run(int(x.channels), y.channels - k, pixels_);
            }
            add_pixels(int(count), [&](int pixel) { return grads + pixel * y.column_stride; }, bias);
        });
    }

    template <class Pixels>
    DIFFPERF_INLINE static void add_pixels(int count, Pixels at, std::vector<double>& totals) {
        for (size_t k = 0; k < totals.size(); k += kLanes<float>) {
            Floats total{};
            for (int pixel = 0; pixel < count; ++pixel) total += load(at(pixel) + k);
            float sum[kLanes<float>];
            store(sum, total);
            for (int lane = 0; lane < kLanes<float>; lane += kLanes<double>)
                store(&totals[k + lane], load(&totals[k + lane]) + load_as<double>(sum + lane));
        }
    }

    // The number of prefetches issued by the products of one slot.
    static Index count_prefetches(Index steps, Index inputs, Index outputs) {
        return ceil_div(inputs, kMaxRows) * ceil_div(outputs, kPanel) * (steps / kStepsPerPrefetch);
    }

    void multiply(Index tiles, Index inputs, Index outputs, bool accumulates) {
        pixels_.set_prefetch_count(kSlots * count_prefetches(tiles, inputs, outputs) * 7 / 8);
        for (int slot = 0; slot < kSlots; ++slot) {
            const int next = (slot + 1) % kSlots;
            operands_.clear();
            operands_.add(get_sums(next, 0, 0), point_stride_);
            operands_.add(y_.at(0, 0, next), y_.slot_stride), operands_.add(x_.at(0, 0, next), x_.slot_stride);
            operands_.set_prefetch_count(count_prefetches(tiles, inputs, outputs));
            for (Index k = 0; k < outputs; k += kPanel) {
                for (Index c = 0; c < inputs; c += kPanel) {
                    const Product<1, kPanel> product{x_.at(0, c, slot),    y_.at(0, k, slot),
                                                     get_sums(slot, k, c), tiles,
                                                     kPanel * kPanel,      accumulates || slot >= kFilterSlots};
                    product.run(int(min_index(kPanel, inputs - c)), outputs - k, pixels_, operands_);
                }
            }
        }
    }

    const ConvArgs& args_;
    NormalisedInput* const norm_;
    const Index max_tiles_;
    const Tiling tiling_;
    const Index inputs_, outputs_, point_stride_;
    const Block x_, y_;
    Buffer<float> sums_;
    Prefetcher pixels_, operands_;
};

template <class Scheme>
void compute_weight_gradient(const ConvArgs& args) {
    // The chunk count and length both grow as sqrt(tiles), which keeps the float32 sums short.
    const Index tiles = Tiling(args.y, Scheme::kTile).count;
    Index chunks = 1;
    const Index min_chunk_tiles = args.x.channels * args.y.channels <= 32 * 64 ? 32 : 128;  // amortises a chunk's sums
    while (4 * chunks * chunks * min_chunk_tiles <= tiles) chunks *= 2;

    // Each split of one tensor's channels repeats the other's transform, so split only to fit the cache or to occupy
    // threads.
    const Index max_width = 256, threads = omp_get_max_threads();
    const auto get_split_width = [](Index channels, Index splits) {
        return ceil_div(channels, splits * kPanel) * kPanel;
    };
    Index inputs = get_split_width(args.x.channels, ceil_div(args.x.channels, max_width));
    Index outputs = get_split_width(args.y.channels, ceil_div(args.y.channels, max_width));
    const auto count_splits = [&] { return ceil_div(args.x.channels, inputs) * ceil_div(args.y.channels, outputs); };
    while (chunks * count_splits() < threads && inputs + outputs > 2 * kPanel) {
        Index& wider = inputs >= outputs ? inputs : outputs;
        wider = get_split_width(wider, 2);
    }

    // Longer blocks update the sums less often. A narrow layer's sums fit the cache together with a short block.
    const Index block_tiles = args.x.channels * args.y.channels <= 64 * 64 ? 32 : 64;
    const ChunkSums sums(args, chunks);
    const std::vector<uint32_t> keys = args.norm ? make_position_keys(args.norm->args) : std::vector<uint32_t>();
    const Index across = ceil_div(args.x.channels, inputs);
    parallel_for_queue(chunks * count_splits(), 16 * tiles * (args.x.channels + args.y.channels), [&](JobQueue& jobs) {
        std::optional<NormalisedInput> norm;
        if (args.norm) norm.emplace(*args.norm, keys);
        Worker<Scheme> worker(args, inputs, outputs, min_index(block_tiles, tiles), norm ? &*norm : nullptr);
        for (Index job; (job = jobs.take()) < jobs.count;) {
            const Index chunk = job / count_splits(), split = job % count_splits();
            worker.run(chunk, tiles * chunk / chunks, tiles * (chunk + 1) / chunks, split % across * inputs,
                       split / across * outputs, sums);
        }
    });
    sums.write_totals();
}

}  // namespace

void conv_weight_gradient(const ConvArgs& args) {
    if (args.weight.height == 1) return compute_weight_gradient<Pointwise>(args);
    args.x.height < args.y.height ? compute_weight_gradient<Upsampled>(args)
                                  : compute_weight_gradient<Winograd3x3>(args);
}

}  // namespace diffperf::DIFFPERF_TARGET
