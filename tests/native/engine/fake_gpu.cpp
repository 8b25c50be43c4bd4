#include "fake_gpu.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace horosign::testing {
namespace {

using DeviceLock = std::lock_guard<std::recursive_mutex>;

thread_local int current_index = -1;

std::vector<FakeGpu*>& all_gpus() {
  static auto& gpus = *new std::vector<FakeGpu*>;
  return gpus;
}

char* painted(size_t bytes) {
  return static_cast<char*>(std::memset(new char[bytes], 0xA5, bytes));
}

}  // namespace

std::recursive_mutex& device_mutex() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

FakeGpu::FakeGpu(std::string uuid, int index)
    : uuid_(std::move(uuid)), index_(index), kernels_(queued_kernels(*this)) {}

FakeGpu& FakeGpu::make(std::string uuid) {
  const DeviceLock lock(device_mutex());
  const int index = static_cast<int>(all_gpus().size());
  return *all_gpus().emplace_back(new FakeGpu(std::move(uuid), index));
}

FakeGpu* FakeGpu::current() {
  const DeviceLock lock(device_mutex());
  return current_index < 0 ? nullptr : all_gpus()[current_index];
}

std::unique_lock<std::recursive_mutex> FakeGpu::use() {
  std::unique_lock lock(device_mutex());
  if (broken_) throw std::runtime_error("an illegal memory access was encountered");
  return lock;
}

bool FakeGpu::Queue::run_to(uint64_t position) {
  for (; done < position; ++done, work.pop_front()) {
    if (!work.front()()) return false;
  }
  return true;
}

void FakeGpu::queue(Stream stream, Work work) {
  const auto lock = use();
  CHECK_THAT(streams_.count(stream), "That is no stream of this GPU.");
  streams_[stream]->work.push_back(std::move(work));
}

void FakeGpu::synchronize() {
  await(
      [this] {
        const DeviceLock lock(device_mutex());
        bool empty = true;
        for (const auto& queue : engine_queues_) {
          if (!broken_) empty = queue->run_to(queue->end()) && empty;
        }
        return empty;
      },
      "the whole GPU");
}

size_t FakeGpu::unfinished() {
  const DeviceLock lock(device_mutex());
  size_t count = 0;
  for (const auto& queue : engine_queues_) count += queue->work.size() - queue->releases;
  return count;
}

size_t FakeGpu::resources() {
  const DeviceLock lock(device_mutex());
  return resources_;
}

size_t FakeGpu::pinned_frees() {
  const DeviceLock lock(device_mutex());
  return pinned_frees_;
}

void FakeGpu::break_down() {
  const DeviceLock lock(device_mutex());
  broken_ = true;
}

int FakeGpu::enter() {
  const auto lock = use();
  return std::exchange(current_index, index_);
}

void FakeGpu::leave(int previous) noexcept { current_index = previous; }

Stream FakeGpu::create_user_stream() {
  const auto lock = use();
  const auto queue = std::make_shared<Queue>();
  streams_[queue.get()] = queue;
  return queue.get();
}

Stream FakeGpu::create_stream() {
  const auto lock = use();
  const Stream stream = create_user_stream();
  engine_queues_.push_back(streams_[stream]);
  return stream;
}

void FakeGpu::destroy_stream(Stream stream) noexcept {
  const DeviceLock lock(device_mutex());
  CHECK(streams_.erase(stream));
}

Event FakeGpu::create_event() {
  const auto lock = use();
  ++resources_;
  return new Mark;
}

void FakeGpu::destroy_event(Event event) noexcept {
  const DeviceLock lock(device_mutex());
  --resources_;
  delete static_cast<Mark*>(event);
}

void FakeGpu::record(Event event, Stream stream) {
  const auto lock = use();
  *static_cast<Mark*>(event) = {streams_.at(stream), streams_.at(stream)->end()};
}

void FakeGpu::wait(Stream stream, Event event) {
  const auto lock = use();
  queue(stream, [mark = *static_cast<Mark*>(event)] { return mark.queue->run_to(mark.position); });
}

bool FakeGpu::reached(Event event) {
  const auto lock = use();
  Mark& mark = *static_cast<Mark*>(event);
  // The first poll finds nothing done, so asking once and going on is no wait.
  return mark.polls++ > 0 && mark.queue->run_to(mark.position);
}

void* FakeGpu::allocate(size_t bytes, Stream) {
  const auto lock = use();
  ++resources_;
  return device_address(painted(bytes));
}

void FakeGpu::release(void* memory, Stream stream) noexcept {
  const DeviceLock lock(device_mutex());
  --resources_;
  Queue& queue = *streams_.at(stream);
  ++queue.releases;
  const std::shared_ptr<char[]> doomed(memory_behind(static_cast<char*>(memory)));
  queue.work.push_back([&queue, doomed] { return --queue.releases, true; });
}

void* FakeGpu::allocate_pinned(size_t bytes) {
  const auto lock = use();
  ++resources_;
  char* memory = painted(bytes);
  pinned_[memory] = bytes;
  return memory;
}

void FakeGpu::release_pinned(void* memory) noexcept {
  synchronize();
  const DeviceLock lock(device_mutex());
  --resources_;
  ++pinned_frees_;
  CHECK(pinned_.erase(static_cast<char*>(memory)));
  delete[] static_cast<char*>(memory);
}

bool FakeGpu::is_pinned(const void* memory, size_t bytes) const {
  const char* first = static_cast<const char*>(memory);
  auto block = pinned_.upper_bound(first);
  return block != pinned_.begin() && (--block, first + bytes <= block->first + block->second);
}

void FakeGpu::transfer(void* to, const void* from, size_t bytes, Stream stream) {
  const auto lock = use();
  const bool inward = is_on_device(to);
  CHECK(is_pinned(inward ? from : to, bytes));
  if (inward) to = memory_behind(to);
  if (!inward) from = memory_behind(from);
  queue(stream, [=] { return std::memcpy(to, from, bytes), true; });
}

}  // namespace horosign::testing
