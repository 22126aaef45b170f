// Adasum combines inputs pairwise, up a binary tree. For subtrees a and b of m and n inputs,
//
//     (1 - m/(m+n) * a.b/|a|^2) a  +  (1 - n/(m+n) * a.b/|b|^2) b
//
// which is their sum if they are orthogonal and the mean of their inputs if those are parallel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <span>
#include <utility>

namespace fusedcomm {

// Inner products are kept in a type whose range holds the square of any float64.
using Sum = long double;
static_assert(std::numeric_limits<Sum>::max_exponent >= 16384);

// One stretch of a tensor, as each input has it. Input i's row starts at `first + i * stride`.
struct Rows {
  std::size_t tensor;
  std::byte* first;
  std::size_t stride;
  std::size_t bytes;

  std::byte* row(std::size_t input) const { return first + input * stride; }
  Rows part(std::size_t offset, std::size_t at_most) const {
    return {tensor, first + offset, stride, std::min(at_most, bytes - offset)};
  }
};

// Joins the subtree over inputs [begin, middle) with the one over [middle, end).
struct Node {
  std::size_t begin;
  std::size_t middle;  // no two nodes have the same
  std::size_t end;

  std::pair<Sum, Sum> coefficients(Sum aa, Sum ab, Sum bb) const {
    const auto of = [&](std::size_t inputs, Sum norm) {
      return norm == 0 ? 1
                       : 1 - ab * static_cast<Sum>(inputs) / (norm * static_cast<Sum>(end - begin));
    };
    return {of(middle - begin, aa), of(end - middle, bb)};
  }
};

// A level is the nodes whose left subtree has `width` inputs, which is a power of two.
template <class Visit>
void for_each_node(std::size_t inputs, std::size_t width, Visit visit) {
  for (std::size_t begin = 0; begin + width < inputs; begin += 2 * width) {
    visit(Node{begin, begin + width, std::min(inputs, begin + 2 * width)});
  }
}

// A way to find one tensor's Adasum. Until it is solved, every stretch of the tensor is measured,
// the sums are totalled over whoever holds the stretches, and then it advances.
class AdasumMethod {
 public:
  enum class Progress : unsigned char { kSolved, kMeasureAgain, kTooInaccurate };

  virtual ~AdasumMethod() = default;
  virtual void measure(const Rows& rows) = 0;
  virtual std::span<Sum> sums() = 0;
  virtual Progress advance() = 0;
  // A target may be one of the rows.
  virtual void combine(const Rows& rows, std::span<std::byte* const> targets) = 0;
};

}  // namespace fusedcomm
