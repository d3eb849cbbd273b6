"""CuPy arrays whose last byte is the last mapped one, so that reading past them faults."""

from cuda.bindings import driver

from tests.support.arrays import CuPy


def _checked(reply):
    status, *values = reply
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


class EdgeCuPy(CuPy):
    """A context manager: its arrays are unmapped on the way out."""

    name, margin_after = "cupy at the edge of mapped memory", 0

    def __enter__(self):
        self.xp.empty(1)  # makes the context current
        self._mappings = []
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for owner in (self._properties, self._access):
            owner.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            owner.location.id = self.xp.cuda.Device().id
        finest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = _checked(driver.cuMemGetAllocationGranularity(self._properties, finest))
        return self

    def allocate(self, size):
        mapped = -(-size // self._page) * self._page
        base = _checked(
            driver.cuMemAddressReserve(mapped + self._page, 0, 0, 0)
        )  # the last page stays a hole
        handle = _checked(driver.cuMemCreate(mapped, self._properties, 0))
        _checked(driver.cuMemMap(base, mapped, 0, handle, 0))
        _checked(driver.cuMemSetAccess(base, mapped, [self._access], 1))
        self._mappings.append((base, mapped, handle))
        memory = self.xp.cuda.UnownedMemory(int(base), mapped, self, self.xp.cuda.Device().id)
        return self.xp.ndarray((size,), "uint8", self.xp.cuda.MemoryPointer(memory, mapped - size))

    def __exit__(self, *_):
        self.xp.cuda.runtime.deviceSynchronize()
        for base, mapped, handle in self._mappings:
            _checked(driver.cuMemUnmap(base, mapped))
            _checked(driver.cuMemRelease(handle))
            _checked(driver.cuMemAddressFree(base, mapped + self._page))
