#include "transport/staged.h"

#include <map>

namespace horosign {
namespace {

class StagedTransfer final : public Transfer {
 public:
  StagedTransfer(Transport& host, const GpuStream& stream, Pool& pinned, const Phase& phase,
                 Tag tag)
      : host_(host), stream_(stream), tag_(tag), destinations_(phase.receives), staged_(phase) {
    // What goes to many peers leaves the device once.
    std::map<std::pair<void*, size_t>, void*> copies;
    for (Message& send : staged_.sends) {
      void*& copy = copies[{send.data, send.bytes}];
      if (!copy) {
        copy = buffers_.emplace_back(pinned.take(send.bytes)).get();
        stream.gpu.transfer(copy, send.data, send.bytes, stream.handle);
      }
      send.data = copy;
    }
    for (Message& receive : staged_.receives) {
      receive.data = buffers_.emplace_back(pinned.take(receive.bytes)).get();
    }
    copied_out_ = std::make_unique<Fence>(stream.gpu, stream.handle);
  }

  bool done() override {
    if (!sending_) {
      if (!copied_out_->done()) return false;
      sending_ = host_.start(staged_, tag_);
    }
    if (!sending_->done()) return false;
    for (size_t i = 0; i < destinations_.size(); ++i) {
      stream_.gpu.transfer(destinations_[i].data, staged_.receives[i].data, destinations_[i].bytes,
                           stream_.handle);
    }
    destinations_.clear();
    return true;
  }

 private:
  Transport& host_;
  const GpuStream& stream_;
  Tag tag_;
  std::vector<Message> destinations_;
  Phase staged_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Transfer> copied_out_, sending_;
};

class StagedTransport final : public Transport {
 public:
  StagedTransport(Transport& host, const GpuStream& stream, Pool& pinned)
      : host_(host), stream_(stream), pinned_(pinned) {}

  std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) override {
    return std::make_unique<StagedTransfer>(host_, stream_, pinned_, phase, tag);
  }

 private:
  Transport& host_;
  const GpuStream& stream_;
  Pool& pinned_;
};

}  // namespace

std::unique_ptr<Transport> staged_transport(Transport& host, const GpuStream& stream,
                                            Pool& pinned) {
  return std::make_unique<StagedTransport>(host, stream, pinned);
}

}  // namespace horosign
