// Scatter-reduce-allgather: every member talks to every owner, so a value is quantized at most once
// on its way there. Each member starts with another peer, so that no link gets all traffic at once.
#include "collective/schedule.h"

namespace cgx::sra {

void scatter(const Level& level, Schedule& schedule) {
  std::vector<Schedule::Delivery> deliveries;
  for (int distance = 1; distance < level.size(); ++distance) {
    deliveries.push_back({level.after(distance), level.after(distance)});
    schedule.receive_values(level, {level.index, level.after(-distance)});
  }
  schedule.send_values(level, deliveries);
  schedule.exchange(level);
  if (level.size() > 0) schedule.add_all(level);
}

void gather(const Level& level, Schedule& schedule) {
  for (int distance = 1; distance < level.size(); ++distance) {
    schedule.send_results(level, {level.index, level.after(distance)});
    schedule.receive_results(level, {level.after(-distance), level.after(-distance)});
  }
  schedule.exchange(level);
}

}  // namespace cgx::sra
