// The text that source.py fills in for each kernel.

namespace lk {

$steps

struct Function {
  template <$types> LK_INLINE auto operator()($elements) const {
    $body
  }
};

struct Geometry {
  $geometry
};

extern "C" __global__ void __launch_bounds__(kThreads) labkit_elementwise($parameters, const Geometry geometry) {
  elementwise(geometry.walk, Function{},
              $operands);
}

}  // namespace lk
