/* NVML: readings that the mock does not simulate. Monitors such as nvitop expect NOT_SUPPORTED, since
 * real cards lack some of these too, but report a missing symbol as a broken driver.
 */
#include "nvml_abi.h"

#define UNSUPPORTED(reading) \
    NVML nvmlDeviceGet##reading(struct device *device) { \
        QUERY(device, true); \
        return NVML_NOT_SUPPORTED; \
    }

UNSUPPORTED(BAR1MemoryInfo)
UNSUPPORTED(ClockInfo)
UNSUPPORTED(DisplayActive)
UNSUPPORTED(DisplayMode)
UNSUPPORTED(DriverModel)
UNSUPPORTED(FanSpeed)
UNSUPPORTED(MaxClockInfo)
UNSUPPORTED(PcieThroughput)
UNSUPPORTED(PerformanceState)
UNSUPPORTED(PersistenceMode)
UNSUPPORTED(PowerManagementLimit)
UNSUPPORTED(PowerUsage)
UNSUPPORTED(Serial)
UNSUPPORTED(Temperature)
