// Which inputs each output of pooling or interpolation reads along one axis, and with what weights. The CPU back end
// includes this file and NVRTC gets it as a string.
#pragma once

#include "kernels/ir/scalar.h"

namespace ferry::scalar {

enum class Window : i32 {
  sliding,        // `size` taps, `dilation` apart, that move by `stride`
  adaptive,       // the inputs that an equal share of the axis touches
  nearest,        // the input at scale * output, rounded down
  linear,         // the two inputs around scale * output + shift
  nearest_exact,  // the input at scale * (output + 1/2), rounded down
  cubic,          // the four inputs around scale * output + shift, with the edge pixels repeated
  // These two are stretched by a scale above 1, and leave out what is beyond the edges.
  antialiased_linear,
  antialiased_cubic,
};

constexpr bool is_antialiased(Window kind) { return kind >= Window::antialiased_linear; }

/// Keys, "Cubic convolution interpolation for digital image processing" (1981). `a` is the slope at a distance of 1.
template <class Real>
inline Real cubic_weight(Real distance, Real a) {
  if (distance < 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

/// PyTorch's `a`, which is OpenCV's; with antialiasing it takes Pillow's.
inline constexpr f64 kCubicSlope = -0.75, kAntialiasedCubicSlope = -0.5;

/// first, first + step, ... below end.
struct Span {
  i32 first, end, step = 1;
};

struct Axis {
  i32 inputs = 1, outputs = 1;
  i32 size = 1, stride = 1, padding = 0, dilation = 1;
  i32 divisor = 0;             // of a sliding window's sum; with 0, it is the number of taps
  bool counts_padding = true;  // whether that number includes the taps in the padding
  f64 scale = 1, shift = 0;

  /// From a sliding window's first tap to its last, inclusive.
  i32 extent() const { return (size - 1) * dilation + 1; }

  /// The inputs that `output` reads. Positions are computed in `Real`.
  template <Window Kind, class Real>
  Span sources(i32 output) const {
    if constexpr (Kind == Window::sliding) {
      const i32 start = output * stride - padding, end = minimum(start + extent(), inputs);
      return {start >= 0 ? start : dilation - 1 - (-start - 1) % dilation, end, dilation};
    } else if constexpr (Kind == Window::adaptive) {
      return share(output, outputs, inputs);
    } else if constexpr (Kind == Window::nearest) {
      const i32 input = minimum(i32(f32(output) * f32(scale)), inputs - 1);  // PyTorch's is f32 for every dtype
      return {input, input + 1};
    } else if constexpr (Kind == Window::nearest_exact) {
      // PyTorch's positions are f32, which decides the ties. That holds the halves up to 2^23.
      const bool fits_f32 = maximum(inputs, outputs) <= 1 << 23;
      const i32 at = fits_f32 ? i32((f32(output) + 0.5F) * f32(scale)) : i32((output + 0.5) * scale);
      return {minimum(at, inputs - 1), minimum(at + 1, inputs)};
    } else if constexpr (Kind == Window::linear) {
      const i32 input = i32(position<Real>(output));
      return {minimum(input, inputs - 1), minimum(input + 2, inputs)};
    } else {
      const i32 below = i32(floor(centre<Real>(output))), reach = radius<Kind>();
      return {minimum(maximum(below + 1 - reach, 0), inputs - 1), minimum(below + 1 + reach, inputs)};
    }
  }

  /// A span that holds every output that reads `input`, and perhaps others.
  template <Window Kind, class Real>
  Span readers(i32 input) const {
    if constexpr (Kind == Window::sliding) {
      const i32 padded = input + padding, beyond = padded - (size - 1) * dilation;
      return {beyond <= 0 ? 0 : (beyond - 1) / stride + 1, minimum(padded / stride + 1, outputs)};
    } else if constexpr (Kind == Window::adaptive) {
      return share(input, inputs, outputs);
    } else {
      if (scale == 0) return {0, outputs};
      const auto output_at = [&](i32 at) {
        return i32(minimum(maximum((Real(at) - Real(shift)) / Real(scale), Real(0)), Real(outputs)));
      };
      return {input == 0 ? 0 : output_at(input - radius<Kind>()),
              input == inputs - 1 ? outputs : minimum(output_at(input + radius<Kind>()) + 2, outputs)};
    }
  }

  /// How much of `input` goes into `output`, but for its `normalizer`. Windows that average have no dilation.
  template <Window Kind, class Real>
  Real weight(i32 output, i32 input) const {
    const Span span = sources<Kind, Real>(output);
    if (input < span.first || input >= span.end) return 0;
    if constexpr (Kind == Window::linear) return 1 - abs(position<Real>(output) - Real(input));
    if constexpr (Kind == Window::cubic) {
      const Real at = centre<Real>(output);
      const i32 first = input == 0 ? i32(floor(at)) - 1 : input,
                last = input == inputs - 1 ? i32(floor(at)) + 2 : input;
      Real total = 0;
      for (i32 tap = first; tap <= last; ++tap) total += cubic_weight(abs(at - Real(tap)), Real(kCubicSlope));
      return total;
    }
    if constexpr (is_antialiased(Kind)) {
      const Real distance = abs(centre<Real>(output) - Real(input)) * (1 / maximum(Real(scale), Real(1)));
      if (Kind == Window::antialiased_linear) return maximum(1 - distance, Real(0));
      return cubic_weight(distance, Real(kAntialiasedCubicSlope));
    }
    i32 taps = span.end - span.first;
    if (Kind == Window::sliding && counts_padding) taps = minimum(size, inputs + 2 * padding - output * stride);
    return 1 / Real(divisor != 0 ? divisor : taps);
  }

  /// The factor that makes the weights of `output` add up to 1.
  template <Window Kind, class Real>
  Real normalizer(i32 output) const {
    if (!is_antialiased(Kind)) return 1;
    const Span span = sources<Kind, Real>(output);
    Real total = 0;
    for (i32 input = span.first; input < span.end; ++input) total += weight<Kind, Real>(output, input);
    return 1 / total;
  }

 private:
  /// How far from its position an output reads.
  template <Window Kind>
  i32 radius() const {
    constexpr i32 kPlain = Kind == Window::cubic || Kind == Window::antialiased_cubic ? 2 : 1;
    return is_antialiased(Kind) ? i32(ceil(minimum(kPlain * maximum(scale, 1.0), inputs + 2.0))) : kPlain;
  }

  static Span share(i64 part, i64 parts, i64 length) {
    return {i32(part * length / parts), i32(((part + 1) * length + parts - 1) / parts)};
  }

  template <class Real>
  Real centre(i32 output) const {
    return Real(scale) * Real(output) + Real(shift);
  }

  template <class Real>
  Real position(i32 output) const {
    return minimum(maximum(centre<Real>(output), Real(0)), Real(inputs - 1));
  }
};

/// Dense buffers [outer, height, width, inner]. Channels-last images have their channels in `inner`, and row-major ones
/// in `outer`.
struct Planes {
  i64 outer, inner;
  Axis rows, columns;
};

/// Whether `value` replaces `best` as a window's maximum. The first of equals wins, and so does NaN.
template <class T>
inline bool beats(T value, T best) {
  return (value > best) | (value != value);
}

}  // namespace ferry::scalar
