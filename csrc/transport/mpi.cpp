#include "transport/mpi.h"

#include <algorithm>
#include <type_traits>

#include "transport/library.h"

namespace horosign {
namespace {

// MPI counts in int.
constexpr size_t kMaxMessageBytes = size_t{1} << 30;
// No less than any MPI's MPI_MAX_ERROR_STRING.
constexpr size_t kErrorTextBytes = 4096;

// Point-to-point messages only. Unlike MPI's non-blocking collectives they may start in any order,
// fail quietly when a rank dies, and can be counted to the byte.
template <typename Handle>
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const MpiHandles& handles)
      : communicator_(handle(handles.communicator)),
        byte_type_(handle(handles.byte_type)),
        any_source_(handles.any_source),
        max_tag_(handles.max_tag),
        status_(handles.status_bytes / sizeof(uint64_t) + 1) {
    const Library library(handles.library, RTLD_NOLOAD);
    library.find(isend_, "MPI_Isend");
    library.find(irecv_, "MPI_Irecv");
    library.find(test_, "MPI_Test");
    library.find(cancel_, "MPI_Cancel");
    library.find(request_free_, "MPI_Request_free");
    library.find(error_string_, "MPI_Error_string");
  }

  std::unique_ptr<Transfer> start(const Phase& phase, Tag tag) override {
    const int mpi_tag = tag == 0 ? 0 : 1 + static_cast<int>((tag - 1) % max_tag_);
    auto requests = std::make_unique<Requests>(*this);
    // Sends go first. A receive may at once tell the peer to start its large message, and its
    // answer to our send would then queue behind that: the link would carry one way at a time.
    for (const Message& message : phase.sends) requests->post(message, mpi_tag, false);
    for (const Message& message : phase.receives) requests->post(message, mpi_tag, true);
    traffic.count(phase);
    return requests;
  }

 private:
  class Requests final : public Transfer {
   public:
    explicit Requests(MpiTransport& mpi) : mpi_(mpi) {}

    ~Requests() override {
      // Nothing can be done here about an error, so none is looked at.
      for (; next_ < list_.size(); ++next_) {
        Request& request = list_[next_];
        if (request.receives) mpi_.cancel_(&request.handle);
        mpi_.request_free_(&request.handle);
      }
    }

    void post(const Message& message, int tag, bool receives) {
      const int peer = message.peer == kAnyPeer ? mpi_.any_source_ : message.peer;
      const auto post = receives ? mpi_.irecv_ : mpi_.isend_;
      for (size_t at = 0; at < message.bytes; at += kMaxMessageBytes) {
        const int bytes = static_cast<int>(std::min(kMaxMessageBytes, message.bytes - at));
        Handle request{};
        mpi_.require(post(static_cast<char*>(message.data) + at, bytes, mpi_.byte_type_, peer, tag,
                          mpi_.communicator_, &request),
                     receives ? "MPI_Irecv" : "MPI_Isend", message.peer);
        list_.push_back({request, message.peer, receives});
      }
    }

    // Testing one request advances them all.
    bool done() override {
      while (next_ < list_.size()) {
        Request& request = list_[next_];
        int complete = 0;
        const int code = mpi_.test_(&request.handle, &complete, mpi_.status_.data());
        // A request that failed may have been freed, so it is not touched again.
        if (complete || code != 0) ++next_;
        mpi_.require(code, "MPI_Test", request.peer);
        if (!complete) return false;
      }
      return true;
    }

   private:
    struct Request {
      Handle handle;
      int peer;
      bool receives;
    };

    MpiTransport& mpi_;
    std::vector<Request> list_;
    size_t next_ = 0;
  };

  static Handle handle(uintptr_t value) {
    if constexpr (std::is_pointer_v<Handle>) {
      return reinterpret_cast<Handle>(value);
    } else {
      return static_cast<Handle>(value);
    }
  }

  void require(int code, const char* call, int peer) const {
    if (code == 0) return;
    std::string text(kErrorTextBytes, '\0');
    int length = 0;
    text.resize(error_string_(code, text.data(), &length) == 0 ? length : 0);
    throw LinkError(peer, std::string(call) + " gave error " + std::to_string(code) + ", " + text);
  }

  Handle communicator_, byte_type_;
  int any_source_, max_tag_;
  // Written by MPI and never read: its layout, like MPI_STATUS_IGNORE, differs between MPIs.
  std::vector<uint64_t> status_;

  int (*isend_)(void*, int, Handle, int, int, Handle, Handle*);
  int (*irecv_)(void*, int, Handle, int, int, Handle, Handle*);
  int (*test_)(Handle*, int*, void*);
  int (*cancel_)(Handle*);
  int (*request_free_)(Handle*);
  int (*error_string_)(int, char*, int*);
};

}  // namespace

std::unique_ptr<Transport> mpi_transport(const MpiHandles& handles) {
  if (handles.handle_bytes == sizeof(int)) return std::make_unique<MpiTransport<int>>(handles);
  return std::make_unique<MpiTransport<void*>>(handles);
}

}  // namespace horosign
