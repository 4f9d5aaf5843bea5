#pragma once

#include <string>

namespace ferry {

// The levels have the same numbers as in Python's logging.
enum class Level { kInfo = 20, kWarning = 30 };

// Never blocks, since a short-lived thread passes the record on. A flood is thinned out. No message
// may hold a key or a ticket's secret.
void log(Level level, std::string message);

using LogSink = void (*)(Level level, const std::string& message);
// Null stops the log, and waits a moment for the records that are on their way.
void set_log_sink(LogSink sink);

}  // namespace ferry
