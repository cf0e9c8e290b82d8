#include "tests/doubles/cuda/ptx/machine.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/doubles/cuda/driver/memory.h"
#include "tests/doubles/cuda/ptx/arithmetic.h"

namespace cudasim::ptx {
namespace {

constexpr int kWarpSize = 32;
// A generic address keeps its Space above these bits.
constexpr int kAddressBits = 56;

enum class Status { kRunning, kAtBarrier, kAtWarpBarrier, kFinished };

struct Thread {
  // Returns the slot that is the instruction's operand number `index`.
  uint64_t& Operand(const Instruction& instruction, size_t index) {
    return slots[instruction.operands[index]];
  }

  std::vector<uint64_t> slots;
  std::vector<char> local_memory;
  size_t next_instruction = 0;
  Status status = Status::kRunning;
};

uint64_t Volume(const std::array<unsigned, 3>& sizes) {
  return uint64_t{sizes[0]} * sizes[1] * sizes[2];
}

void SetCoordinates(uint64_t* slots, uint64_t index,
                    const std::array<unsigned, 3>& sizes) {
  slots[0] = index % sizes[0];
  slots[1] = index / sizes[0] % sizes[1];
  slots[2] = index / sizes[0] / sizes[1];
}

size_t ItemBytes(const Instruction& instruction) {
  return static_cast<size_t>(instruction.type.bits / 8) *
         instruction.type.lanes;
}

// A plain move, or one that packs a vector into a register or unpacks it.
void Move(const Instruction& instruction, Thread& thread) {
  const int parts = static_cast<int>(instruction.operands.size()) - 1;
  if (parts == 1) {
    thread.Operand(instruction, 0) = thread.Operand(instruction, 1);
    return;
  }
  const int bits = instruction.type.bits / parts;
  if (instruction.first_is_vector) {
    const uint64_t packed = thread.Operand(instruction, parts);
    for (int i = 0; i < parts; ++i)
      thread.Operand(instruction, i) = (packed >> (i * bits)) & LowBits(bits);
    return;
  }
  uint64_t packed = 0;
  for (int i = 0; i < parts; ++i)
    packed |= (thread.Operand(instruction, i + 1) & LowBits(bits))
              << (i * bits);
  thread.Operand(instruction, 0) = packed;
}

uint64_t ConvertAddress(const Instruction& instruction, uint64_t address) {
  if (instruction.mode == Mode::kTo) return address & LowBits(kAddressBits);
  return address | (static_cast<uint64_t>(instruction.space) << kAddressBits);
}

uint64_t ConvertOperands(const Instruction& instruction, Thread& thread) {
  const auto convert = [&](size_t index) {
    return Convert(thread.Operand(instruction, index), instruction.source_type,
                   instruction.type, instruction.rounding,
                   instruction.saturates);
  };
  // Two sources become a packed pair, with the first in the upper half.
  return instruction.operands.size() == 3 ? (convert(1) << 16) | convert(2)
                                          : convert(1);
}

uint64_t ComputeLanes(const Instruction& instruction, Thread& thread) {
  const auto source = [&](size_t index) -> uint64_t {
    return index < instruction.operands.size()
               ? thread.Operand(instruction, index)
               : 0;
  };
  const uint64_t low =
      Compute(instruction, source(1), source(2), source(3), source(4));
  if (instruction.type.lanes == 1) return low;
  return low | (Compute(instruction, source(1) >> 16, source(2) >> 16,
                        source(3) >> 16, 0)
                << 16);
}

// Returns the lane whose value a shuffle gives to `lane`.
int SourceLane(const Instruction& shuffle, Thread& thread, int lane) {
  const int distance = static_cast<int>(thread.Operand(shuffle, 2) % kWarpSize);
  const uint64_t control = thread.Operand(shuffle, 3);
  const int segment_mask = static_cast<int>((control >> 8) % kWarpSize);
  const int segment = lane & segment_mask;
  const int bound =
      segment | (static_cast<int>(control % kWarpSize) & ~segment_mask);
  if (shuffle.mode == Mode::kUp)
    return lane - distance >= bound ? lane - distance : lane;
  int source = segment | (distance & ~segment_mask);
  if (shuffle.mode == Mode::kDown) source = lane + distance;
  if (shuffle.mode == Mode::kButterfly) source = lane ^ distance;
  return source <= bound ? source : lane;
}

class Machine {
 public:
  Machine(const Function& function, std::vector<char> parameters)
      : function_(function),
        parameters_(std::move(parameters)),
        shared_memory_(function.shared_bytes) {}

  void RunGrid(const Grid& grid) {
    Thread fresh = {function_.initial_slots,
                    std::vector<char>(function_.local_bytes)};
    std::copy(grid.threads.begin(), grid.threads.end(),
              &fresh.slots[kBlockSize]);
    std::copy(grid.blocks.begin(), grid.blocks.end(), &fresh.slots[kGridSize]);
    // Threads that never meet run to their end in turn, and can share one set
    // of slots.
    const uint64_t block_size = Volume(grid.threads);
    std::vector<Thread> threads(function_.threads_cooperate ? block_size : 1,
                                fresh);
    for (uint64_t block = 0; block < Volume(grid.blocks); ++block) {
      for (uint64_t index = 0; index < block_size; ++index) {
        Thread& thread = threads[function_.threads_cooperate ? index : 0];
        SetCoordinates(&thread.slots[kThreadId], index, grid.threads);
        SetCoordinates(&thread.slots[kBlockId], block, grid.blocks);
        thread.slots[kLaneId] = index % kWarpSize;
        thread.next_instruction = 0;
        thread.status = RunUntilStopped(thread);
      }
      while (ReleaseWarps(threads) || ReleaseBarrier(threads)) {
        for (Thread& thread : threads) {
          if (thread.status == Status::kRunning)
            thread.status = RunUntilStopped(thread);
        }
      }
    }
  }

 private:
  Status RunUntilStopped(Thread& thread) {
    while (thread.next_instruction < function_.code.size()) {
      const Instruction& instruction =
          function_.code[thread.next_instruction++];
      if (instruction.guard >= 0 && ((thread.slots[instruction.guard] & 1) !=
                                     0) == instruction.guard_negated)
        continue;
      const auto operand = [&](size_t index) -> uint64_t& {
        return thread.Operand(instruction, index);
      };
      switch (instruction.opcode) {
        case Opcode::kLd:
          Load(instruction, thread);
          break;
        case Opcode::kSt:
          Store(instruction, thread);
          break;
        case Opcode::kAtom:
        case Opcode::kRed:
          UpdateAtomically(instruction, thread);
          break;
        case Opcode::kMov:
          Move(instruction, thread);
          break;
        case Opcode::kCvta:
          operand(0) = ConvertAddress(instruction, operand(1));
          break;
        case Opcode::kCvt:
          operand(0) = ConvertOperands(instruction, thread);
          break;
        case Opcode::kSelp:
          operand(0) = (operand(3) & 1) ? operand(1) : operand(2);
          break;
        case Opcode::kBra:
          thread.next_instruction = instruction.branch_target;
          break;
        case Opcode::kRet:
          return Status::kFinished;
        case Opcode::kBar:
          return instruction.mode == Mode::kWarp ? Status::kAtWarpBarrier
                                                 : Status::kAtBarrier;
        case Opcode::kShfl:
          return Status::kAtWarpBarrier;
        case Opcode::kUnknown:
          TrapUnknown(instruction);
        default:
          operand(0) = ComputeLanes(instruction, thread);
      }
    }
    return Status::kFinished;
  }

  // Returns the `size` bytes at the address that is operand number `index`.
  char* Access(const Instruction& instruction, Thread& thread, size_t index,
               size_t size) {
    uint64_t address = thread.Operand(instruction, index) + instruction.offset;
    if (instruction.space == Space::kShared) address &= LowBits(32);
    if (address % size != 0)
      throw Trap(CUDA_ERROR_MISALIGNED_ADDRESS,
                 "misaligned address in " + instruction.text);
    const Space space = instruction.space == Space::kGeneric
                            ? static_cast<Space>(address >> kAddressBits)
                            : instruction.space;
    if (space == Space::kGeneric) {
      if (IsAllocated(address, size)) return BytesAt(address);
    } else {
      std::vector<char>& memory = MemoryOf(space, thread);
      address &= LowBits(kAddressBits);
      if (address + size <= memory.size()) return &memory[address];
    }
    throw Trap(CUDA_ERROR_ILLEGAL_ADDRESS,
               "illegal address in " + instruction.text);
  }

  std::vector<char>& MemoryOf(Space space, Thread& thread) {
    if (space == Space::kParam) return parameters_;
    return space == Space::kShared ? shared_memory_ : thread.local_memory;
  }

  bool IsAllocated(uint64_t address, size_t size) {
    for (const Block& block : touched_blocks_) {
      if (block.Holds(address, size)) return true;
    }
    const std::optional<Block> block = FindBlock(address);
    if (!block) return false;
    touched_blocks_.push_back(*block);
    return block->Holds(address, size);
  }

  void Load(const Instruction& instruction, Thread& thread) {
    const size_t count = instruction.operands.size() - 1;
    const size_t size = ItemBytes(instruction);
    const char* bytes = Access(instruction, thread, count, count * size);
    for (size_t i = 0; i < count; ++i) {
      uint64_t value = 0;
      std::memcpy(&value, bytes + i * size, size);
      thread.Operand(instruction, i) =
          instruction.type.IsSigned() ? Extend(value, instruction.type) : value;
    }
  }

  void Store(const Instruction& instruction, Thread& thread) {
    const size_t count = instruction.operands.size() - 1;
    const size_t size = ItemBytes(instruction);
    char* bytes = Access(instruction, thread, 0, count * size);
    for (size_t i = 0; i < count; ++i)
      std::memcpy(bytes + i * size, &thread.Operand(instruction, i + 1), size);
  }

  // Atomic within the kernel, since only one of its threads runs at a time.
  void UpdateAtomically(const Instruction& instruction, Thread& thread) {
    const bool returns_old_value = instruction.opcode == Opcode::kAtom;
    const size_t address = returns_old_value ? 1 : 0;
    const size_t size = ItemBytes(instruction);
    char* bytes = Access(instruction, thread, address, size);
    uint64_t before = 0;
    std::memcpy(&before, bytes, size);
    const uint64_t operand = thread.Operand(instruction, address + 1);
    uint64_t after = before;
    if (instruction.mode == Mode::kCompareAndSwap) {
      if (before == (operand & LowBits(instruction.type.bits)))
        after = thread.Operand(instruction, address + 2);
    } else if (instruction.mode == Mode::kAdd && instruction.type.lanes == 1) {
      after = Compute(instruction, before, operand, 0, 0);
    } else {
      TrapUnknown(instruction);
    }
    std::memcpy(bytes, &after, size);
    if (returns_old_value) thread.Operand(instruction, 0) = before;
  }

  // Returns the shuffle at which the thread has stopped, or null.
  const Instruction* PendingShuffle(const Thread& thread) const {
    if (thread.status != Status::kAtWarpBarrier) return nullptr;
    const Instruction& instruction =
        function_.code[thread.next_instruction - 1];
    return instruction.opcode == Opcode::kShfl ? &instruction : nullptr;
  }

  // Completes the shuffles and warp barriers, and returns whether there were
  // any.
  bool ReleaseWarps(std::vector<Thread>& threads) const {
    for (size_t first = 0; first < threads.size(); first += kWarpSize) {
      Thread* warp = &threads[first];
      const int lanes =
          static_cast<int>(std::min<size_t>(kWarpSize, threads.size() - first));
      std::array<uint64_t, kWarpSize> offered = {};
      for (int lane = 0; lane < lanes; ++lane) {
        if (const Instruction* shuffle = PendingShuffle(warp[lane]))
          offered[lane] = warp[lane].Operand(*shuffle, 1);
      }
      for (int lane = 0; lane < lanes; ++lane) {
        if (const Instruction* shuffle = PendingShuffle(warp[lane])) {
          warp[lane].Operand(*shuffle, 0) =
              offered[SourceLane(*shuffle, warp[lane], lane)];
        }
      }
    }
    return Release(threads, Status::kAtWarpBarrier);
  }

  static bool ReleaseBarrier(std::vector<Thread>& threads) {
    return Release(threads, Status::kAtBarrier);
  }

  static bool Release(std::vector<Thread>& threads, Status stopped) {
    bool any = false;
    for (Thread& thread : threads) {
      if (thread.status != stopped) continue;
      thread.status = Status::kRunning;
      any = true;
    }
    return any;
  }

  const Function& function_;
  std::vector<char> parameters_;
  std::vector<char> shared_memory_;
  std::vector<Block>
      touched_blocks_;  // Spares taking the driver's lock at each access.
};

}  // namespace

Work Bind(const Function& function, const Grid& grid, void** arguments) {
  std::vector<char> parameters(function.parameter_bytes);
  for (const Symbol& parameter : function.parameters) {
    std::memcpy(&parameters[parameter.address], *arguments++, parameter.size);
  }
  return [&function, grid, parameters] {
    try {
      Machine(function, parameters).RunGrid(grid);
    } catch (const Trap& trap) {
      Fault(trap.error, function.name + ": " + trap.what());
    }
  };
}

}  // namespace cudasim::ptx
