// What the MPI transport asks of MPI. It finds these doubles in the test program itself.
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "check.h"
#include "transport/mpi.h"

namespace {

std::vector<std::string> mpi_calls;  // A request is its place in this list.
int failing_request = -1;

int record_post(const char* call, int bytes, int peer, int* request) {
  *request = static_cast<int>(mpi_calls.size());
  mpi_calls.push_back(call + std::to_string(bytes) + " with " + std::to_string(peer));
  return 0;
}

int record_release(const char* call, const int* request) {
  mpi_calls.push_back(call + std::to_string(*request));
  return 0;
}

}  // namespace

extern "C" {
int MPI_Isend(void*, int bytes, int, int peer, int, int, int* request) {
  return record_post("send ", bytes, peer, request);
}
int MPI_Irecv(void*, int bytes, int, int peer, int, int, int* request) {
  return record_post("receive ", bytes, peer, request);
}
int MPI_Test(int* request, int* complete, void*) {
  *complete = *request != failing_request;
  return *complete ? 0 : 75;
}
int MPI_Cancel(int* request) { return record_release("cancel ", request); }
int MPI_Request_free(int* request) { return record_release("free ", request); }
int MPI_Error_string(int, char* text, int* length) {
  *length = static_cast<int>(std::strlen(std::strcpy(text, "a process failed")));
  return 0;
}
}

namespace horosign::testing {
namespace {

std::unique_ptr<Transport> transport_over_doubles() {
  return mpi_transport({"", sizeof(int), 20, 1, 2, -2, 32767});
}

void check_mpi_calls(const std::vector<std::string>& expected) {
  std::string seen;
  for (const std::string& call : mpi_calls) seen += call + "; ";
  CHECK_THAT(mpi_calls == expected, seen);
}

TEST(mpi_is_given_every_send_before_any_receive) {
  char data[8];
  const Phase phase{{{1, data, 1}, {2, data, 2}}, {{1, data, 3}, {2, data, 4}}};
  const auto transport = transport_over_doubles();
  CHECK(transport->start(phase, 1)->done());
  check_mpi_calls({"send 1 with 1", "send 2 with 2", "receive 3 with 1", "receive 4 with 2"});
}

TEST(a_message_too_long_for_an_int_goes_to_mpi_in_pieces) {
  const size_t bytes = (size_t{1} << 31) + 5;
  void* data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(data != MAP_FAILED);
  const auto transport = transport_over_doubles();
  CHECK(transport->start({{{1, data, bytes}}, {}}, 1)->done());
  check_mpi_calls({"send 1073741824 with 1", "send 1073741824 with 1", "send 5 with 1"});
  CHECK(transport->traffic.bytes_sent == bytes);
}

TEST(a_failed_mpi_request_names_its_peer_and_only_the_others_are_released) {
  char data[8];
  const auto transport = transport_over_doubles();
  failing_request = 1;
  try {
    transport->start({{{1, data, 1}, {2, data, 1}, {3, data, 1}}, {{1, data, 1}}}, 1)->done();
    fail("the error went unnoticed");
  } catch (const LinkError& error) {
    CHECK(error.peer == 2);
    CHECK(contains(error.what(), "MPI_Test gave error 75, a process failed"));
  }
  check_mpi_calls({"send 1 with 1", "send 1 with 2", "send 1 with 3", "receive 1 with 1", "free 2",
                   "cancel 3", "free 3"});
}

}  // namespace
}  // namespace horosign::testing
