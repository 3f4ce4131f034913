// Ring: every member talks to its two neighbours alone. A sum is quantized again at each member on
// its way to the owner. The result's bytes are passed on as they are.
#include "collective/schedule.h"

namespace cgx::ring {
namespace {

// The stages that a larger ring elsewhere has beyond this one's.
void stand_by(const Level& level, Schedule& schedule) {
  for (int size = greater(level.size(), 1); size < level.most_members; ++size) {
    schedule.exchange(level);
  }
}

}  // namespace

void scatter(const Level& level, Schedule& schedule) {
  stand_by(level, schedule);
  if (level.size() == 1) schedule.add_all(level);
  for (int ranks = 1; ranks < level.size(); ++ranks) {
    const Schedule::Delivery from{level.after(-ranks - 1), level.after(-1)};
    schedule.send_values(level, {{level.after(-ranks), level.after(1)}});
    schedule.receive_values(level, from);
    schedule.exchange(level);
    schedule.add_one(level, from, ranks);
  }
}

void gather(const Level& level, Schedule& schedule) {
  for (int hop = 1; hop < level.size(); ++hop) {
    schedule.send_results(level, {level.after(1 - hop), level.after(1)});
    schedule.receive_results(level, {level.after(-hop), level.after(-1)});
    schedule.exchange(level);
  }
  stand_by(level, schedule);
}

}  // namespace cgx::ring
