// The part of libzmq 4.3 that horosign uses, declared here so that building needs no zmq.h.
#pragma once

#include <cstddef>
#include <string>

namespace horosign::zmq {

enum Type : int { kPair = 0, kRep = 4, kRouter = 6 };

enum Flag : int { kDontwait = 1, kSndmore = 2 };

enum Option : int {
  kLinger = 17,
  kBacklog = 19,
  kMaxmsgsize = 22,
  kSndhwm = 23,
  kRcvhwm = 24,
  kLastEndpoint = 32,
  kRouterMandatory = 33,
  kTcpKeepalive = 34,
  kTcpKeepaliveIdle = 36,
  kIpv6 = 42,
  kPlainServer = 44,
  kPlainUsername = 45,
  kPlainPassword = 46,
  kCurveServer = 47,
  kCurvePublickey = 48,
  kCurveSecretkey = 49,
  kCurveServerkey = 50,
  kZapDomain = 55,
  kConnectRoutingId = 61,
  kHandshakeIvl = 66,
};

enum Report : int {
  kEventClosed = 0x80,
  kEventDisconnected = 0x200,
  kEventHandshakeFailedNoDetail = 0x800,
  kEventHandshakeSucceeded = 0x1000,
  kEventHandshakeFailedProtocol = 0x2000,
  kEventHandshakeFailedAuth = 0x4000,
  kProtocolErrorZmtpMechanismMismatch = 0x11000002,
};

struct Msg {
  alignas(void*) unsigned char opaque[64];
};

struct Api {
  // `path` is a loaded library that is libzmq or depends on it, such as pyzmq's extension.
  explicit Api(const std::string& path);

  void (*version)(int*, int*, int*);
  const char* (*strerror)(int);
  void* (*ctx_new)();
  int (*ctx_term)(void*);
  void* (*socket)(void*, int);
  int (*close)(void*);
  int (*setsockopt)(void*, int, const void*, size_t);
  int (*getsockopt)(void*, int, void*, size_t*);
  int (*bind)(void*, const char*);
  int (*connect)(void*, const char*);
  int (*disconnect)(void*, const char*);
  int (*socket_monitor)(void*, const char*, int);
  int (*send)(void*, const void*, size_t, int);
  int (*msg_init)(Msg*);
  int (*msg_init_data)(Msg*, void*, size_t, void (*)(void*, void*), void*);
  int (*msg_send)(Msg*, void*, int);
  int (*msg_recv)(Msg*, void*, int);
  int (*msg_close)(Msg*);
  void* (*msg_data)(Msg*);
  size_t (*msg_size)(const Msg*);
  int (*msg_more)(const Msg*);
  char* (*z85_encode)(char*, const unsigned char*, size_t);
  int (*curve_public)(char*, const char*);
  unsigned char* (*z85_decode)(unsigned char*, const char*);
};

}  // namespace horosign::zmq
