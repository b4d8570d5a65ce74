// y = scale · (conv(x) + bias) + residual_scale · residual. grad_x is the same convolution with the weight transposed
// and flipped. Each thread transforms a block of tiles, multiplies and applies the inverse transform, so the
// transformed data stays in its cache.
#include <optional>

#include "arguments/conv.h"
#include "cpu/conv_pointwise.h"
#include "cpu/pages.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Consecutive tiles.
struct TileRange {
    Index first, end;
};

template <class Scheme>
class Worker {
public:
    // `norm`, if not null, is applied to the input.
    Worker(const ConvArgs& args, const Filters<Scheme>& filters, Index block_tiles, NormalisedInput* norm)
        : args_(args),
          filters_(filters),
          tiling_(args.y, Scheme::kTile),
          block_tiles_(block_tiles),
          block_(kSlots + 1, block_tiles, max_index(args.weight.channels, args.weight.batch)),
          x_(args.x, false, norm),
          skip_(args.skip, false, norm, args.x.channels),
          y_(args.y),
          residual_(args.residual, args.residual.height < args.y.height),
          bias_(pad_to_lanes(args.y.channels)) {
        for (Index k = 0; args.bias && k < args.y.channels; ++k) bias_[k] = args.scale * args.bias[k];
    }

    // Writes sample `first_sample` to index 0 of y. `next` is this thread's next job, for prefetching.
    void run(TileRange job, TileRange next, Index first_sample = 0) {
        for_each_even_range(job.first, job.end, block_tiles_, [&](Index first, Index count) {
            const TileRange block{first, first + count},
                rest = block.end < job.end ? TileRange{block.end, job.end} : next;
            read(block);
            plan_prefetches(block, {rest.first, min_index(rest.first + block_tiles_, rest.end)});
            multiply(count);
            tiling_.for_each_tile(first, count, [&](Index index, const Tile& tile) {
                y_.move_to({tile.sample - first_sample, tile.row, tile.column});
                if (args_.residual.data) residual_.read(tile);
                args_.residual.data ? write<true>(index) : write<false>(index);
            });
        });
        y_.commit();
    }

private:
    static constexpr int kSlots = Scheme::kPoints * Scheme::kPoints;
    static constexpr Index kDepth = 128;  // input channels per partial sum, so that a filter panel fits L1
    static constexpr Index kMaxCachedFloats = 64 << 10;  // floats

    void read(TileRange block) {
        const auto read_part = [&](auto& window, Index first_channel) {
            tiling_.for_each_tile(block.first, block.end - block.first, [&](Index index, const Tile& tile) {
                window.read(tile);
                block_.fill<Scheme::kPoints, Scheme::input>(index, 1, window, first_channel);
            });
        };
        read_part(x_, 0);
        if (args_.skip.data) read_part(skip_, args_.x.channels);
    }

    void plan_prefetches(TileRange block, TileRange next) {
        const Index inputs = args_.weight.channels, outputs = args_.weight.batch;
        const Index pieces = ceil_div(block.end - block.first, kMaxRows);
        const Index prefetch_count = kSlots * pieces * ceil_div(outputs, kPanel) * inputs / kStepsPerPrefetch;
        const auto prefetch_block = [&](const ImageView& image) {
            if (image.height == args_.y.height)
                prefetch_tiles(pixels_, image, tiling_, Scheme::kTile, 0, block.first, block.end);
        };
        pixels_.clear();
        if (args_.norm && args_.norm->grad_x[0].data) {  // y is then a buffer, and the norm's backward pass follows
            prefetch_block(args_.norm->x[0]), prefetch_block(args_.norm->x[1]);
        } else {
            prefetch_block(args_.y), prefetch_block(args_.residual);
        }
        for (const ImageView* image : {&args_.x, &args_.skip})
            prefetch_tiles(pixels_, *image, tiling_, x_.kStep, Scheme::kHalo, next.first, next.end);
        pixels_.set_prefetch_count(prefetch_count * 7 / 8);  // finish early: the end of each run wastes prefetches

        // The filters are read sequentially, and are prefetched one panel ahead.
        const float* const first = filters_.at(0, 0, 0);
        const Index lead = kDepth * kPanel, size = filters_.size();
        weights_.clear();
        if (size > kMaxCachedFloats) weights_.add(first + lead, size - lead), weights_.add(first, lead);
        weights_.set_prefetch_count(prefetch_count);
    }

    // Each product overwrites the slot that the previous product read, which halves the block's size.
    void multiply(Index tiles) {
        const Index inputs = args_.weight.channels, outputs = args_.weight.batch;
        for (int slot = 0; slot < kSlots; ++slot) {
            for (Index k = 0; k < outputs; k += kPanel) {
                for (Index c = 0; c < inputs; c += kDepth) {
                    const Product<kPanel, 1> product{block_.at(0, c, slot + 1), filters_.at(slot, k, c),
                                                     block_.at(0, k, slot),     min_index(kDepth, inputs - c),
                                                     block_.panel_stride,       c > 0};
                    product.run(int(tiles), outputs - k, pixels_, weights_);
                }
            }
        }
    }

    template <bool WithResidual>
    void write(Index tile) const {
        const float residual_scale = args_.residual_scale;
        const Index stride = block_.slot_stride;
        for (Index k = 0; k < args_.y.channels; k += kLanes<float>) {
            const float* const slots = block_.at(tile, k, 0);
            const Floats bias = load(&bias_[k]);
            transform<Scheme::kPoints, Scheme::kTile, Scheme::output>(
                [&](int point) { return load(slots + point * stride); },
                [&](int pixel, Floats value) {
                    value += bias;
                    if (WithResidual) value += residual_scale * load(residual_[pixel] + k);
                    store(y_[pixel] + k, value);
                });
        }
    }

    const ConvArgs& args_;
    const Filters<Scheme>& filters_;
    const Tiling tiling_;
    const Index block_tiles_;
    const Block block_;
    Window<Scheme::kPatch, Scheme::kHalo> x_, skip_;
    Window<Scheme::kTile> y_, residual_;
    std::vector<float> bias_;
    Prefetcher pixels_, weights_;
};

// Splits the tiles into jobs of about one block, equally many per thread. Jobs are whole samples if the batch is large
// enough.
struct JobPartition {
    Index sample_tiles, block_tiles, unit, units, count;
    bool has_whole_samples;

    JobPartition(const ConvArgs& args, const Tiling& tiling) : sample_tiles(tiling.rows * tiling.columns) {
        // A longer block reads the filters less often, and a shorter one fits L2.
        block_tiles = args.weight.channels * args.weight.batch > 64 * 128 ? 48 : 24;
        const Index threads = omp_get_max_threads(), batch = args.y.batch;
        has_whole_samples = batch % threads == 0 || batch >= 4 * threads;
        unit = has_whole_samples ? sample_tiles : 1, units = tiling.count / unit;
        count = min_index(units, ceil_div(units, max_index(block_tiles / unit, 1) * threads) * threads);
        block_tiles = ceil_div(get_max_tile_count(), ceil_div(get_max_tile_count(), block_tiles));
    }

    Index get_max_tile_count() const { return ceil_div(units, count) * unit; }
    TileRange operator[](Index job) const {
        return {units * job / count * unit, units * min_index(job + 1, count) / count * unit};
    }

    // Calls `visit(tiles, next)` on the jobs that this thread gets.
    template <class Visitor>
    void take(JobQueue& queue, Visitor visit) const {
        for (Index job = queue.take(); job < count;) {
            // Reserving the next job allows prefetching its pixels. Near the end of the queue it would unbalance the
            // load.
            const bool reserves = job + 2 * omp_get_num_threads() < count;
            const Index next = reserves ? queue.take() : count;
            visit((*this)[job], (*this)[next]);
            job = reserves ? next : queue.take();
        }
    }
};

Index count_elements(const ConvArgs& args) {
    return args.y.batch * args.y.height * args.y.width * (args.weight.channels + args.weight.batch);
}

void prepare_output(const ImageView& image) {
    advise_huge_pages(Array{image.data, DType::float32}, image.batch * image.channels * image.height * image.width);
}

template <class Pass>
void for_each_sample(const ConvArgs& args, const std::vector<uint32_t>& keys, Pass pass) {
    parallel_for_ranges(args.y.batch, count_elements(args), [&](Index begin, Index end) {
        NormalisedInput norm(*args.norm, keys);
        for (Index sample = begin; sample < end; ++sample) pass(norm, sample);
    });
}

template <class Scheme>
void convolve(const ConvArgs& args) {
    prepare_output(args.y);
    const Filters<Scheme> filters(args.weight, args.scale);
    const JobPartition jobs(args, Tiling(args.y, Scheme::kTile));
    const std::vector<uint32_t> keys = args.norm ? make_position_keys(args.norm->args) : std::vector<uint32_t>();
    if (args.norm && !jobs.has_whole_samples)
        for_each_sample(args, keys, [](auto& norm, Index sample) { norm.compute_statistics(sample); });
    parallel_for_queue(jobs.count, count_elements(args), [&](JobQueue& queue) {
        std::optional<NormalisedInput> norm;
        if (args.norm) norm.emplace(*args.norm, keys);
        Worker<Scheme> worker(args, filters, jobs.block_tiles, norm ? &*norm : nullptr);
        jobs.take(queue, [&](TileRange job, TileRange next) {
            for (Index tile = job.first; norm && jobs.has_whole_samples && tile < job.end; tile += jobs.sample_tiles)
                norm->compute_statistics(tile / jobs.sample_tiles);
            worker.run(job, next);
        });
    });
}

void multiply_pixels(const ConvArgs& args) {
    prepare_output(args.y);
    const Filters<Pointwise> filters(args.weight, args.scale);
    const Index blocks = ceil_div(PixelBlocks::count_pixels(args), PixelBlocks::kPixels);
    const Index jobs = min_index(blocks, 8 * omp_get_max_threads());
    parallel_for_queue(jobs, count_elements(args), [&](JobQueue& queue) {
        PixelBlocks worker(args, filters);
        for (Index job; (job = queue.take()) < jobs;) {
            for (Index block = blocks * job / jobs; block < blocks * (job + 1) / jobs; ++block) worker.run(block);
        }
    });
}

// Writes the gradient of the activations to a buffer, and runs the norm's backward pass on each sample while it is in
// the cache.
void convolve_into_norm(const ConvArgs& args) {
    for (const ImageView& grad : args.norm->grad_x) prepare_output(grad);
    const Filters<Winograd3x3> filters(args.weight, args.scale);
    const JobPartition jobs(args, Tiling(args.y, Winograd3x3::kTile));
    const std::vector<uint32_t> keys = make_position_keys(args.norm->args);
    const Index channels = args.weight.batch, row = args.y.width * channels, size = args.y.height * row;
    const Buffer<float> batch(jobs.has_whole_samples ? 0 : args.y.batch * size);
    parallel_for_queue(jobs.count, count_elements(args), [&](JobQueue& queue) {
        const Buffer<float> samples(jobs.has_whole_samples ? jobs.get_max_tile_count() / jobs.sample_tiles * size : 0);
        ConvArgs buffered = args;
        float* const data = jobs.has_whole_samples ? samples : batch;
        buffered.y = {data, args.y.batch, channels, args.y.height, args.y.width, size, 1, row, channels};
        Worker<Winograd3x3> worker(buffered, filters, jobs.block_tiles, nullptr);
        NormalisedInput norm(*args.norm, keys);
        jobs.take(queue, [&](TileRange job, TileRange next) {
            if (!jobs.has_whole_samples) return worker.run(job, next);
            const Index first = job.first / jobs.sample_tiles;
            worker.run(job, next, first);
            for (Index sample = first; sample < job.end / jobs.sample_tiles; ++sample)
                norm.backward(sample, samples + (sample - first) * size);
        });
    });
    if (!jobs.has_whole_samples)
        for_each_sample(args, keys, [&](auto& norm, Index sample) { norm.backward(sample, batch + sample * size); });
}

}  // namespace

void conv_forward(const ConvArgs& args) {
    const bool are_matrices = is_matrix(args.x) && is_matrix(args.skip) && is_matrix(args.y) && !args.residual.data;
    if (args.weight.height == 1) return are_matrices ? multiply_pixels(args) : convolve<Pointwise>(args);
    args.x.height < args.y.height ? convolve<Upsampled>(args) : convolve<Winograd3x3>(args);
}

void conv_input_gradient(const ConvArgs& args) {
    ConvArgs transposed{args.y, args.weight, args.x};
    transposed.scale = args.scale, transposed.norm = args.norm;
    ImageView& weight = transposed.weight;
    std::swap(weight.batch, weight.channels), std::swap(weight.sample_stride, weight.channel_stride);
    weight.data += (weight.height - 1) * (weight.row_stride + weight.column_stride);
    weight.row_stride *= -1, weight.column_stride *= -1;
    if (args.norm) return convolve_into_norm(transposed);
    args.x.height < args.y.height ? convolve<Pooled>(transposed) : conv_forward(transposed);
}

}  // namespace diffperf::DIFFPERF_TARGET
