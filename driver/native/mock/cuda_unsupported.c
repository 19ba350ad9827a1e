/* Entry points for what the mock does not simulate. cuda.core refuses to start on a driver that lacks any of them,
 * so they exist, and say that they are not supported.
 */
#include "driver.h"

#define UNSUPPORTED(name, abi, version) API(name, abi, version, void) { return NOT_SUPPORTED; }

UNSUPPORTED(cuDevResourceGenerateDesc, , 12040)
UNSUPPORTED(cuGraphExecUpdate, _v2, 12000)
UNSUPPORTED(cuGraphNodeFindInClone, , 10000)
UNSUPPORTED(cuGraphNodeSetParams, , 12020)
UNSUPPORTED(cuGraphReleaseUserObject, , 11030)
UNSUPPORTED(cuGraphRetainUserObject, , 11030)
UNSUPPORTED(cuGraphicsUnregisterResource, , 3000)
UNSUPPORTED(cuIpcOpenEventHandle, , 4010)
UNSUPPORTED(cuMipmappedArrayGetLevel, , 5000)
UNSUPPORTED(cuSurfObjectCreate, , 5000)
UNSUPPORTED(cuSurfObjectDestroy, , 5000)
UNSUPPORTED(cuTexObjectCreate, , 5000)
UNSUPPORTED(cuTexObjectDestroy, , 5000)
UNSUPPORTED(cuUserObjectCreate, , 11030)
UNSUPPORTED(cuUserObjectRelease, , 11030)

TWINS(cuGraphicsUnmapResources, , _ptsz, 3000, (unsigned count, void *resources, struct stream *handle),
      (count, resources, handle)) {
    return NOT_SUPPORTED;
}
