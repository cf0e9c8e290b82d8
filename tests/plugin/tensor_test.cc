#include "plugin/dlpack/tensor.h"

#include <doctest.h>

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "plugin/dlpack/ledger.h"
#include "plugin/dlpack/platform.h"
#include "tests/plugin/kind_thrown.h"

namespace xla_bridge {
namespace {

struct Producer {
  Producer() {
    managed.version = {1, 0};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensorVersioned* self) {
      ++static_cast<Producer*>(self->manager_ctx)->deletions;
    };
    managed.dl_tensor = {data, kHost, 2, {kDLFloat, 32, 1}, shape, nullptr, 8};
  }

  float data[8] = {};
  int64_t shape[2] = {2, 3};
  DLManagedTensorVersioned managed{};
  std::atomic<int> deletions{0};
};

TEST_CASE("deleter runs once after views on many threads") {
  Producer producer;
  std::vector<std::thread> threads;
  {
    const Tensor tensor = Tensor::Adopt(&producer.managed);
    for (int i = 0; i < 8; ++i) {
      threads.emplace_back([managed = tensor.View().ExportLegacy()] {
        managed->deleter(managed);
      });
    }
    CHECK(producer.deletions == 0);
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(producer.deletions == 1);
}

TEST_CASE("refused tensor is not adopted") {
  Producer producer;
  producer.shape[0] = -1;
  CHECK(KindThrown([&] { Tensor::Adopt(&producer.managed); }) ==
        ErrorKind::kInvalidTensor);
  CHECK(producer.deletions == 0);
}

TEST_CASE("no element lies at the null address") {
  const auto reversed = [](uintptr_t address) {
    return MakeInfo(reinterpret_cast<void*>(address), kHost,
                    DType::FromName("uint8"), {9}, {-1});
  };
  CHECK(KindThrown([&] { reversed(8); }) == ErrorKind::kInvalidTensor);
  CHECK(reversed(9).Window({8}, {1}).address() == 1);
}

TEST_CASE("export folds the offset and keeps its own shape") {
  Producer producer;
  producer.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  DLManagedTensorVersioned* out = Tensor::Adopt(&producer.managed).Export(true);
  producer.shape[1] = 99;
  CHECK(out->dl_tensor.data == producer.data + 2);
  CHECK(out->dl_tensor.byte_offset == 0);
  CHECK(out->dl_tensor.shape[1] == 3);
  CHECK(out->dl_tensor.strides[0] == 3);
  CHECK(out->flags ==
        (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED));
  out->deleter(out);
}

TEST_CASE("offset of a handle is kept apart") {
  Producer producer;
  producer.managed.dl_tensor.device = {kDLMetal, 0};
  const DLTensor out = Tensor::Adopt(&producer.managed).AsDLTensor();
  CHECK(out.data == producer.data);
  CHECK(out.byte_offset == 8);
}

TEST_CASE("every dtype survives DLPack and its name") {
  for (size_t i = 0; i < DType::kCount; ++i) {
    const DType dtype = DType::At(i);
    CHECK(DType::FromDLPack(dtype.dlpack(), /*padded=*/true) == dtype);
    CHECK(DType::FromName(dtype.name()) == dtype);
  }
}

TEST_CASE("ledger lists a loan while it lives") {
  Producer producer;
  const auto first = reinterpret_cast<uintptr_t>(producer.data + 2);
  {
    const Tensor loan = EnterInLedger(Tensor::Adopt(&producer.managed),
                                      Ownership::kLoan, "a", "b");
    CHECK(GetStats().live_loans == 1);
    CHECK(FindInLedger({first + 23, first + 99}).at(0).borrower == "b");
    CHECK(FindInLedger({first + 24, first + 99}).empty());
    CHECK(FindInLedger({first - 8, first}).empty());
  }
  CHECK(GetStats().live_loans == 0);
  CHECK(producer.deletions == 1);
}

}  // namespace
}  // namespace xla_bridge
