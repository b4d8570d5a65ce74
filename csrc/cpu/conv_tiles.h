// Tile access to images, and storage for transformed tiles.
#pragma once

#include <vector>

#include "arguments/conv.h"
#include "cpu/chunks.h"
#include "cpu/normalised_input.h"
#include "cpu/parallel.h"
#include "cpu/products.h"
#include "cpu/transpose.h"
#include "cpu/winograd.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr Index kCacheLineFloats = 16;  // floats in a cache line

// Rounds `stride` up to an odd number of cache lines, to avoid cache set conflicts between rows.
constexpr Index pad_stride(Index stride) { return (ceil_div(stride, kCacheLineFloats) | 1) * kCacheLineFloats; }

struct Tile {
    Index sample, row, column;
};

// The tiles that cover an image, numbered row by row through the batch.
struct Tiling {
    Index rows, columns, count;

    Tiling(const ImageView& image, int side)
        : rows(ceil_div(image.height, side)),
          columns(ceil_div(image.width, side)),
          count(image.batch * rows * columns) {}

    Tile operator[](Index tile) const { return {tile / columns / rows, tile / columns % rows, tile % columns}; }

    // Calls `visit(index, tile)` on `count` tiles from the `first`, with no division for each.
    template <class Visitor>
    DIFFPERF_INLINE void for_each_tile(Index first, Index count, Visitor visit) const {
        Tile tile = (*this)[first];
        for (Index index = 0; index < count; ++index) {
            visit(index, tile);
            if (++tile.column == columns) tile.column = 0, ++tile.row;
            if (tile.row == rows) tile.row = 0, ++tile.sample;
        }
    }
};

// Calls `visit(first, count)` on ranges of nearly equal length, at most `max_count`.
template <class Visitor>
DIFFPERF_INLINE void for_each_even_range(Index begin, Index end, Index max_count, Visitor visit) {
    for (Index pieces = ceil_div(end - begin, max_count); pieces > 0; --pieces) {
        const Index count = ceil_div(end - begin, pieces);
        visit(begin, count);
        begin += count;
    }
}

// Whether the pixels are the rows of one matrix, in whole vectors. A 1×1 convolution then needs no tiles.
inline bool is_matrix(const ImageView& image) {
    return !image.data || (image.channel_stride == 1 && image.channels == pad_to_lanes(image.channels) &&
                           image.row_stride == image.width * image.column_stride &&
                           image.sample_stride == image.height * image.row_stride);
}

// Copies a slice of `weight` to packed[tap][input][output] if `Packing`, and back otherwise.
template <bool Packing>
void repack_weight(const ImageView& weight, Index first_output, Index outputs, Index first_input, Index inputs,
                   float* packed, Index tap_stride, Index input_stride) {
    float* const origin = weight.data + first_output * weight.sample_stride + first_input * weight.channel_stride;
    const Index run = weight.row_stride == weight.width * weight.column_stride ? weight.height : 1;  // rows of taps
    for (Index row = 0; row < weight.height; row += run) {
        repack<Packing>(origin + row * weight.row_stride, packed + row * weight.width * tap_stride,
                        {run * weight.width, weight.column_stride, tap_stride},
                        {inputs, weight.channel_stride, input_stride}, {outputs, weight.sample_stride});
    }
}

// Pointers to Side × Side pixels, each as whole vectors of channels. They point into the image if it has that layout,
// and otherwise into a packed copy of a strip of tiles: packing a single tile would use little of each cache line and
// evict it before the next tile. With a norm, the copy holds the activations. Out-of-bounds pixels share one buffer
// row, which is zero unless it is written to.
template <int Side, int Halo = 0>
class Window {
public:
    static constexpr int kStep = Side - 2 * Halo;

    // With `upsample`, the image has one pixel for each 2 × 2 pixels of the window.
    explicit Window(const ImageView& image, bool upsample = false, NormalisedInput* norm = nullptr,
                    Index first_channel = 0)
        : image_(image),
          norm_(norm),
          first_channel_(first_channel),
          upsample_(upsample),
          direct_(!norm && image.channel_stride == 1 && image.channels == pad_to_lanes(image.channels)),
          pixel_stride_(pad_stride(pad_to_lanes(image.channels))),
          row_stride_(min_index(kStripTiles * kStep + 2 * Halo, image.width) * pixel_stride_),
          buffer_(get_buffer_size()) {
        // A copy that has whole vectors of channels writes every lane that is read.
        const Index zeros = image.channels == pad_to_lanes(image.channels) ? min_index(pixel_stride_, get_buffer_size())
                                                                           : get_buffer_size();
        memset(buffer_, 0, zeros * sizeof(float));
    }

    Index channels() const { return image_.channels; }

    float* operator[](int pixel) const { return reinterpret_cast<float*>(pixels_[pixel / Side][pixel % Side]); }

    void read(const Tile& tile) {
        if (!direct_ && !is_in_strip(tile)) read_strip(tile);
        set_pixel_addresses(tile);
    }

    // Selects `tile` for writing. Tiles must come in order, and `commit` must follow the last.
    void move_to(const Tile& tile) {
        if (!direct_) {
            if (!is_in_strip(tile)) commit(), first_ = tile;
            tiles_ = tile.column - first_.column + 1;
        }
        set_pixel_addresses(tile);
    }

    void commit() {
        if (tiles_) copy_strip<false>(get_pixel_begin(first_.row));
        first_.sample = -1, tiles_ = 0;
    }

private:
    using Row = VectorOf<Index, 64>::type;  // the addresses of one row of pixels
    static constexpr Index kStripTiles = 32 / kStep;

    Index get_buffer_size() const { return image_.data ? pixel_stride_ + (direct_ ? 0 : Side * row_stride_) : 0; }

    // The rows form a ring buffer, so those shared with the strip above are not copied again.
    void read_strip(const Tile& tile) {
        const Index column = tile.column / kStripTiles * kStripTiles;
        const bool is_next_row = tile.sample == first_.sample && tile.row == first_.row + 1 && column == first_.column;
        const Index top = is_next_row ? get_pixel_end(first_.row, image_.height) : get_pixel_begin(tile.row);
        first_ = {tile.sample, tile.row, column}, tiles_ = kStripTiles;
        copy_strip<true>(top);
    }

    bool is_in_strip(const Tile& tile) const {
        const Index offset = tile.column - first_.column;
        return tile.sample == first_.sample && tile.row == first_.row && offset >= 0 && offset < kStripTiles;
    }

    // For either axis: the image index of a tile's pixel, and the tile's in-bounds range.
    Index get_pixel_index(Index tile, int pixel) const { return (tile * kStep + pixel - Halo) >> upsample_; }
    Index get_pixel_begin(Index tile) const { return max_index(get_pixel_index(tile, 0), Index{0}); }
    Index get_pixel_end(Index tile, Index size) const { return min_index(get_pixel_index(tile, Side - 1) + 1, size); }

    void set_pixel_addresses(const Tile& tile) {
        float* const padding = buffer_;
        float* const origin = direct_ ? image_.data + tile.sample * image_.sample_stride : padding + pixel_stride_;
        const Index left = direct_ ? 0 : get_pixel_begin(first_.column);
        const Index vertical_stride = direct_ ? image_.row_stride : row_stride_;
        const Index across = direct_ ? image_.column_stride : pixel_stride_;
        const Row outside = Row{} + reinterpret_cast<Index>(padding);
        const Row columns = (Row{0, 1, 2, 3, 4, 5, 6, 7} + (tile.column * kStep - Halo)) >> Index{upsample_};
        const Row offsets = (columns - left) * Index(across * sizeof(float));
        const Row is_inside = columns >= 0 && columns < image_.width;
        DIFFPERF_UNROLL
        for (int i = 0; i < Side; ++i) {
            const Index row = get_pixel_index(tile.row, i);
            const Index start =
                reinterpret_cast<Index>(origin) + (direct_ ? row : row % Side) * vertical_stride * sizeof(float);
            const Row mask = is_inside & -Index(row >= 0 && row < image_.height);
            const Row addresses = ((offsets + start) & mask) | (outside & ~mask);
            memcpy(pixels_[i], &addresses, sizeof addresses);
        }
    }

    template <bool Reading>
    void copy_strip(Index top) {
        const Index left = get_pixel_begin(first_.column),
                    columns = get_pixel_end(first_.column + tiles_ - 1, image_.width) - left;
        for (Index rows, bottom = get_pixel_end(first_.row, image_.height); top < bottom; top += rows) {
            rows = norm_ ? 1 : min_index(bottom - top, Side - top % Side);
            float* const image_data = image_.data + first_.sample * image_.sample_stride + top * image_.row_stride +
                                      left * image_.column_stride;
            float* const strip_data = buffer_ + pixel_stride_ + top % Side * row_stride_;
            const Axis across{columns, image_.column_stride, pixel_stride_};
            if (norm_) {
                norm_->activate(image_data, strip_data, across, first_.sample, top * image_.width + left,
                                first_channel_, image_.channels);
            } else {
                repack<Reading>(image_data, strip_data, {rows, image_.row_stride, row_stride_}, across,
                                {image_.channels, image_.channel_stride});
            }
        }
    }

    const ImageView image_;
    NormalisedInput* const norm_;
    const Index first_channel_;  // offset of the image in the norm's channels
    const bool upsample_, direct_;
    const Index pixel_stride_, row_stride_;  // of the buffer
    const Buffer<float> buffer_;
    alignas(64) Index pixels_[Side][8];  // addresses
    Tile first_{-1, 0, 0};               // first tile of the strip
    Index tiles_ = 0;                    // tile count of the strip
};

// Transformed tiles as [slot][panel of channels][tile][channel], with a slot for each pair of points.
class Block {
public:
    const Index panel_stride, slot_stride;

    Block(int slots, Index tiles, Index channels)
        : panel_stride(tiles * kPanel),
          slot_stride(pad_stride(ceil_div(channels, kPanel) * panel_stride)),
          values_(slots * slot_stride) {}

    float* at(Index tile, Index channel, int slot) const {
        return values_ + slot * slot_stride + channel / kPanel * panel_stride + tile * kPanel + channel % kPanel;
    }

    // Fills one tile's slots, from `first_slot` and `first_channel` on.
    template <int Points, void (*Line)(const Floats*, Floats*), int Side, int Halo>
    void fill(Index tile, int first_slot, const Window<Side, Halo>& window, Index first_channel = 0) const {
        const Index stride = slot_stride, channels = window.channels();
        for (Index c = 0; c < channels; c += kLanes<float>) {
            float* const slots = at(tile, first_channel + c, first_slot);
            transform<Side, Points, Line>([&](int pixel) { return load(window[pixel] + c); },
                                          [&](int point, Floats value) { store(slots + point * stride, value); });
        }
    }

private:
    Buffer<float> values_;
};

// Queues the pixels of tiles [first, end) for prefetching, if each row of them is contiguous.
inline void prefetch_tiles(Prefetcher& prefetcher, const ImageView& image, const Tiling& tiling, int side, int halo,
                           Index first, Index end) {
    if (!image.data || image.channel_stride != 1 || image.column_stride > 2 * image.channels) return;
    const bool is_dense = image.sample_stride == image.height * image.width * image.column_stride;
    if (const Index sample = tiling.rows * tiling.columns; is_dense && first % sample == 0 && end % sample == 0)
        return prefetcher.add(image.data + first / sample * image.sample_stride,
                              (end - first) / sample * image.sample_stride);
    while (first < end) {
        const Tile tile = tiling[first];
        const Index across = min_index(end - first, tiling.columns - tile.column), left = tile.column * side;
        const float* const origin = image.data + tile.sample * image.sample_stride + left * image.column_stride;
        // The upper halo and the first row were prefetched with the tiles above.
        const Index top = tile.row ? tile.row * side + halo : 0;
        for (Index row = top; row < min_index((tile.row + 1) * side + halo, image.height); ++row)
            prefetcher.add(origin + row * image.row_stride,
                           min_index(across * side, image.width - left) * image.column_stride);
        first += across;
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
