"""The API's microversions. All are 1.x, so the code names one by its minor number."""

SERVICE = "placement"
ENVIRON_KEY = f"{SERVICE}.microversion"
LATEST = 39
ALL = [f"1.{minor}" for minor in range(LATEST + 1)]
