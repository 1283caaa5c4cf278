// The parameters of im2col.cuh and space_to_depth.cuh in device/ops/. Pairs are along the height, then the width.
#pragma once

#include "kernels/cuda/device/params/pointer.cuh"

namespace ferry::device {

/// A line is one row of one image, numbered through the whole batch.
struct Im2colParams {
  InPointer from;
  OutPointer to;
  i64 count;  // of the elements that are written
  i64 stride[2], padding[2], dilation[2], groups;
  i64 image[2], kernel[2], output[2];
  i64 channels;              // in a group
  i64 first_line, end_line;  // of the convolution's output
  i64 first_input;           // the first line of the image that they reach
};

/// Fewer than 2^31 elements are on either side.
struct SpaceToDepthParams {
  OutPointer image, blocks;
  i64 batch, height, width;
  i64 image_strides[4];  // by batch, channel, row and column
  i64 stride[2], padding[2];
  i64 rows, columns;  // of blocks, which lie densely
};

/// Likewise. `to` starts on 16 bytes.
struct ResizeMatrixParams {
  InPointer from;
  OutPointer to;
  u32 from_rows, from_columns, to_rows, to_columns;
};

}  // namespace ferry::device
