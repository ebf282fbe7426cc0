// Serves Google's fake Pub/Sub on the address in the first argument, until it is killed.
package main

import (
	"os"

	"cloud.google.com/go/pubsub/v2/pstest"
)

func main() {
	pstest.NewServerWithAddress(os.Args[1])
	select {}
}
