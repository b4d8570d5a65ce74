// dropout(silu(group_norm(x + add) · (1 + scale) + shift)). Each pass reads a ChannelRange twice, the second time from
// cache.
#include "cpu/group_tables.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

template <bool ChannelsLast>
class Worker : GroupTables {
public:
    Worker(const GroupNormArgs& args, const std::vector<uint32_t>& keys) : GroupTables(args, keys) {}

    void forward(const ChannelRange& range) {
        read_modulations(range.sample);
        args_.x_dot.data ? compute_statistics<true>(range) : compute_statistics<false>(range);
        for (Index c = range.first_channel; c < range.end_channel; c += channels_per_group_)
            write_statistics(range.sample, c);
        prepare(range);
        if (args_.y_dot.data) return write_with_tangent(range);
        for_each_strip<ChannelsLast>(args_, range, [&](const Strip<ChannelsLast>& strip) {
            const StripData x = StripData::read(args_.x, strip, buffers_[0]), y(args_.y, strip, buffers_[1]);
            const Activation<ChannelsLast> f = make_activation(strip);
            for (int step = 0; step < f.strip.steps; ++step) store(y[step], f.forward(load(x[step]) - f.centre, step));
            y.commit(args_.y, strip);
        });
    }

    void backward(const ChannelRange& range) {
        read_modulations(range.sample);
        prepare(range);
        clear_sums(range);
        // A float32 grad_x stores grad_z for the second pass, unless grad_z equals grad_y.
        const bool saved = args_.grad_x.dtype == DType::float32 && (args_.silu || position_keys_);
        for_each_strip<ChannelsLast>(args_, range, [&](const Strip<ChannelsLast>& strip) {
            const StripData x = StripData::read(args_.x, strip, buffers_[0]);
            const StripData grad_z =
                saved ? StripData(args_.grad_x, strip, buffers_[2]) : StripData(buffers_[2], kStripLanes);
            sum_gradients(strip, x, StripData::read(args_.y, strip, buffers_[1]), grad_z);
            if (saved) grad_z.commit(args_.grad_x, strip);
        });
        for (Index c = range.first_channel; c < range.end_channel; c += channels_per_group_)
            finalize_group(range.sample, c);
        for_each_strip<ChannelsLast>(args_, range, [&](const Strip<ChannelsLast>& strip) {
            const StripData x = StripData::read(args_.x, strip, buffers_[0]), out(args_.grad_x, strip, buffers_[2]);
            const StripData grad = StripData::read(saved ? args_.grad_x : args_.y, strip, buffers_[1]);
            const Activation<ChannelsLast> f = make_activation(strip);
            const InputGradient compute_grad_x = make_input_gradient(strip);
            for (int step = 0; step < f.strip.steps; ++step) {
                const Floats centred = load(x[step]) - f.centre;
                const Floats grad_z = saved ? load(grad[step]) : f.backward(centred, load(grad[step]), step);
                store(out[step], compute_grad_x(centred, grad_z));
            }
            out.commit(args_.grad_x, strip);
        });
    }

private:
    template <bool WithTangent>
    void compute_statistics(const ChannelRange& range) {
        clear_sums(range);
        const Index base = range.sample * args_.channels * args_.positions;
        for (Index c = range.first_channel; c < range.end_channel; ++c) {
            centre_[c] = float(get_element(args_.x, base + c * (ChannelsLast ? 1 : args_.positions)));
        }
        for_each_strip<ChannelsLast>(args_, range, [&](const Strip<ChannelsLast> strip) {
            const StripData x = StripData::read(args_.x, strip, buffers_[0]);
            sum_moments<WithTangent>(strip, x, WithTangent ? StripData::read(args_.x_dot, strip, buffers_[1]) : x);
        });
    }

    void write_with_tangent(const ChannelRange& range) {
        const bool has_x_dot = args_.x_dot.data;
        for_each_strip<ChannelsLast>(args_, range, [&](const Strip<ChannelsLast>& strip) {
            const StripData x = StripData::read(args_.x, strip, buffers_[0]), y(args_.y, strip, buffers_[2]);
            const StripData x_dot = has_x_dot ? StripData::read(args_.x_dot, strip, buffers_[1]) : x;
            const StripData y_dot(args_.y_dot, strip, buffers_[3]);
            const Activation<ChannelsLast> f = make_activation(strip);
            const Floats centre_dot = strip.load_channel_values(centre_dot_.data()),
                         gain_dot = strip.load_channel_values(gain_dot_.data()),
                         offset_dot = strip.load_channel_values(offset_dot_.data());
            for (int step = 0; step < f.strip.steps; ++step) {
                const Floats centred = load(x[step]) - f.centre;
                const Floats centred_dot = (has_x_dot ? load(x_dot[step]) : Floats{}) - centre_dot;
                const auto [value, tangent] =
                    f.forward_with_tangent(centred, centred_dot * f.gain + (centred * gain_dot + offset_dot), step);
                store(y[step], value), store(y_dot[step], tangent);
            }
            y.commit(args_.y, strip), y_dot.commit(args_.y_dot, strip);
        });
    }

    alignas(64) float buffers_[4][kStripSteps * kStripLanes];
};

template <bool ChannelsLast>
void run(const GroupNormArgs& args, void (Worker<ChannelsLast>::*pass)(const ChannelRange&)) {
    const std::vector<uint32_t> keys = make_position_keys(args);

    // Channels-last is fastest on whole rows, so it is split across channels only to occupy idle threads.
    const Index channels_per_group = args.channels / args.groups;
    const Index target_groups = ChannelsLast ? ceil_div(args.groups, ceil_div(omp_get_max_threads(), args.batch)) : 1;
    const Index min_groups = ChannelsLast ? ceil_div(kStripLanes, channels_per_group) : 1;
    const Index width = max_index(target_groups, min_groups) * channels_per_group,
                range_count = ceil_div(args.channels, width);
    // Small ranges are batched into one job, to reduce contention on the queue.
    const Index total = args.batch * range_count,
                ranges_per_job = ceil_div(8192, min_index(width, args.channels) * args.positions);
    parallel_for_queue(
        ceil_div(total, ranges_per_job), args.batch * args.channels * args.positions, [&](JobQueue& jobs) {
            Worker<ChannelsLast> worker(args, keys);
            for (Index job; (job = jobs.take()) < jobs.count;) {
                for (Index range = job * ranges_per_job; range < min_index((job + 1) * ranges_per_job, total);
                     ++range) {
                    const Index first = range % range_count * width;
                    (worker.*pass)({range / range_count, first, min_index(first + width, args.channels)});
                }
            }
        });
}

}  // namespace

void group_norm_forward(const GroupNormArgs& args) {
    for (const Array& output : {args.y, args.y_dot})
        advise_huge_pages(output, args.batch * args.channels * args.positions);
    args.channels_last ? run(args, &Worker<true>::forward) : run(args, &Worker<false>::forward);
}

void group_norm_backward(const GroupNormArgs& args) {
    advise_huge_pages(args.grad_x, args.batch * args.channels * args.positions);
    args.channels_last ? run(args, &Worker<true>::backward) : run(args, &Worker<false>::backward);
}

}  // namespace diffperf::DIFFPERF_TARGET
