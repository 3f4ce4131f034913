// Contiguous stand-ins for the tensors of one call.
//
// gloo refuses some strided tensors, and treats others as if they were contiguous, which silently
// reads and writes the wrong elements.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace cgx {

class Staging {
 public:
  // These return what the inner backend should get, which is the argument if that will do.
  at::Tensor input(const at::Tensor& tensor);
  at::Tensor output(const at::Tensor& tensor);

  template <class T>
  std::vector<T> input(std::vector<T> list) {
    for (T& item : list) item = input(item);
    return list;
  }

  template <class T>
  std::vector<T> output(std::vector<T> list) {
    for (T& item : list) item = output(item);
    return list;
  }

  // Like output(), with a stand-in of the caller's choice.
  void deliver(at::Tensor stand_in, at::Tensor tensor);

  const std::vector<at::Tensor>& outputs() const { return outputs_; }

  // Returns a work that ends with the outputs in the caller's tensors.
  c10::intrusive_ptr<c10d::Work> finish(c10::intrusive_ptr<c10d::Work> work);

 private:
  std::vector<at::Tensor> outputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // from, to
};

}  // namespace cgx
