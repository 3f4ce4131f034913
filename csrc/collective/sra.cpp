#include "collective/sra.h"

#include <deque>

namespace cgx {
namespace {

// The three stages of a piece. Each waits for the transfer that the stage before it started.
class Pipeline {
 public:
  Pipeline(const Plan& plan, const Call& call, Coder& coder, Transport& transport)
      : plan_(plan), call_(call), coder_(coder), transport_(transport) {}

  void scatter(int index) {
    const Piece& piece = plan_.pieces[index];
    const int64_t outgoing = area(index, kOutgoing), incoming = area(index, kIncoming);
    code(Pass::kEncode, piece.others, incoming, outgoing);
    scattering_.push_back(
        exchange([&](int peer) { return slot(outgoing, peer, peer, piece.bytes[peer]); },
                 [&](int peer) { return slot(incoming, peer, peer, piece.bytes[plan_.rank]); }));
  }

  void reduce(int index) {
    const Piece& piece = plan_.pieces[index];
    const int64_t reduced = area(index, kReduced);
    wait_for_oldest(scattering_);
    code(gathers() ? Pass::kReduce : Pass::kSum, piece.own, area(index, kIncoming), reduced);
    if (!gathers()) return;
    gathering_.push_back(
        exchange([&](int peer) { return slot(reduced, plan_.rank, peer, piece.bytes[plan_.rank]); },
                 [&](int peer) { return slot(reduced, peer, peer, piece.bytes[peer]); }));
  }

  void decode(int index) {
    if (!gathers()) return;
    const int64_t reduced = area(index, kReduced);
    wait_for_oldest(gathering_);
    code(Pass::kDecode, plan_.pieces[index].others, reduced, reduced);
  }

 private:
  enum Area { kOutgoing, kIncoming, kReduced };
  using Transfers = std::deque<std::unique_ptr<Transfer>>;

  bool gathers() const { return plan_.collective == Collective::kAllReduce; }

  // An area is in use from one stage to the next, so piece index + lag + 1 finds it free.
  int64_t area(int index, Area which) const {
    return (index % (plan_.lag + 1) * Plan::kAreas + which) * plan_.area_bytes();
  }

  Message slot(int64_t area, int rank, int peer, int bytes) const {
    return {peer, area + rank * plan_.slot_bytes, bytes};
  }

  void code(Pass pass, const RunRange& range, int64_t inbox, int64_t outbox) {
    if (range.segments == 0) return;
    coder_.run(pass, {call_.runs + range.begin, range.count, range.segments, plan_.dtype,
                      call_.data, call_.scratch + inbox, call_.scratch + outbox, plan_.slot_bytes,
                      plan_.rank, plan_.world, call_.divisor, call_.round, call_.feedback});
  }

  template <class Send, class Receive>
  std::unique_ptr<Transfer> exchange(Send send_to, Receive receive_from) {
    std::vector<Message> sends, receives;
    // Each rank starts with a different peer, so that no link gets everyone's traffic at once.
    for (int distance = 1; distance < plan_.world; ++distance) {
      const Message send = send_to((plan_.rank + distance) % plan_.world);
      const Message receive = receive_from((plan_.rank + plan_.world - distance) % plan_.world);
      if (send.bytes > 0) sends.push_back(send);
      if (receive.bytes > 0) receives.push_back(receive);
    }
    return transport_.exchange(sends, receives);
  }

  static void wait_for_oldest(Transfers& transfers) {
    transfers.front()->wait();
    transfers.pop_front();
  }

  const Plan& plan_;
  const Call& call_;
  Coder& coder_;
  Transport& transport_;
  Transfers scattering_, gathering_;
};

}  // namespace

void scatter_reduce_allgather(const Plan& plan, const Call& call, Coder& coder,
                              Transport& transport) {
  Pipeline pipeline(plan, call, coder, transport);
  const int pieces = static_cast<int>(plan.pieces.size());
  const auto exists = [&](int index) { return index >= 0 && index < pieces; };
  for (int step = 0; step < pieces + 2 * plan.lag; ++step) {
    if (exists(step)) pipeline.scatter(step);
    if (exists(step - plan.lag)) pipeline.reduce(step - plan.lag);
    if (exists(step - 2 * plan.lag)) pipeline.decode(step - 2 * plan.lag);
  }
}

}  // namespace cgx
